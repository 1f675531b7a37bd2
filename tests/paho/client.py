"""A Paho client with a persistent session: `client.py pub|sub PORT 311|5 QOS`.

It publishes the lines of its input, or prints the messages that it gets.
"""

import sys
import threading

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

TOPIC = "t"


def connect(name: str, port: int, version: str) -> Client:
    """Connect with a session that outlasts the broker."""
    if version == "5":
        client = Client(CallbackAPIVersion.VERSION2, name, protocol=MQTTProtocolVersion.MQTTv5)
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.SessionExpiryInterval = 3600
        client.connect("127.0.0.1", port, clean_start=False, properties=properties)
    else:
        client = Client(CallbackAPIVersion.VERSION2, name, clean_session=False)
        client.connect("127.0.0.1", port)
    return client


def publish(client: Client, qos: int) -> None:
    """Return once the broker has acknowledged every line."""
    acknowledged = threading.Semaphore(0)
    client.on_publish = lambda *_: acknowledged.release()
    client.loop_start()
    messages = [client.publish(TOPIC, line.rstrip("\n"), qos) for line in sys.stdin]
    for _ in messages:
        acknowledged.acquire()
    client.disconnect()
    client.loop_stop()


def subscribe(client: Client, qos: int) -> None:
    """Subscribe only once, so that the session alone must carry the subscription."""
    client.on_message = lambda _, __, message: print(message.payload.decode(), flush=True)
    client.subscribe(TOPIC, qos)
    client.loop_forever()


if __name__ == "__main__":
    role, port, version, qos = sys.argv[1:]
    {"pub": publish, "sub": subscribe}[role](connect(role, int(port), version), int(qos))
