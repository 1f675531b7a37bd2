//! Every size that a peer may rely on, with the reason for its value.

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The longest topic or filter. Real ones are under 200 bytes.
pub const MAX_TOPIC_BYTES: usize = 4 * KIB;

/// The most levels in a topic or filter. It bounds the depth of matching.
pub const MAX_TOPIC_LEVELS: usize = 128;

/// The largest payload: room for a photo or a firmware image.
pub const MAX_PAYLOAD_BYTES: usize = 8 * MIB;

/// The most that one event's key and headers take when encoded: what HTTP servers allow headers.
pub const MAX_METADATA_BYTES: usize = 64 * KIB;

/// The most events in a batch. It bounds the list of refusals in one confirmation.
pub const MAX_BATCH_EVENTS: u32 = 8192;

/// The size at which a publisher ends a batch. A batch is resent whole, and this much crosses a
/// 64 kbit/s link in 8 s; yet it is enough to make the cost per batch vanish on a fast one.
pub const TARGET_BATCH_BYTES: usize = 64 * KIB;

/// The most batches that a publisher may have sent beyond the last one that it has settled. The
/// broker keeps a receipt for each. Full batches fill a 500 Mbit/s link with a 1 s round trip.
pub const MAX_UNSETTLED_BATCHES: u64 = 1024;

/// The largest first frame, so that a stranger cannot make the other side buffer much.
pub const MAX_FIRST_FRAME_BYTES: usize = 4 * KIB;

/// The largest frame from a client: the largest event with its metadata and topic.
pub const MAX_CLIENT_FRAME_BYTES: usize = MAX_PAYLOAD_BYTES + 256 * KIB;

/// The least that a broker may lower that to, so only a batch with a single event can be too large.
pub const MIN_FRAME_LIMIT_BYTES: usize = 2 * TARGET_BATCH_BYTES;

/// More than a `Publish` takes beside its batch.
pub const PUBLISH_OVERHEAD_BYTES: usize = 64;

/// The largest frame from a broker. A filtered batch can be a little longer than its original.
pub const MAX_BROKER_FRAME_BYTES: usize = 9 * MIB;

/// The most that the part of a frame before its batch may decode to: the longest list of filters.
pub const MAX_CONTROL_BYTES: usize = 2 * MIB;

/// The most filters on one subscriber. One wildcard usually does the work of thousands.
pub const MAX_FILTERS: usize = 16_384;

/// The most bytes in all of one subscriber's filters, so that they fit one frame.
pub const MAX_FILTER_SET_BYTES: usize = MIB;

/// The most levels in all of them. Each can cost the broker 400 bytes.
pub const MAX_FILTER_SET_LEVELS: usize = 100_000;

/// What a delivery costs in credit on top of its batch, so that tiny batches bound memory too.
pub const DELIVERY_OVERHEAD_BYTES: usize = 256;

/// The shortest `dead_after` in milliseconds. Less than this mistakes a busy machine for a fault.
pub const MIN_DEAD_AFTER_MILLIS: u32 = 100;

/// The longest `dead_after` in milliseconds: an hour. It bounds what a vanished client holds.
pub const MAX_DEAD_AFTER_MILLIS: u32 = 3_600_000;

/// The longest name of a subscription.
pub const MAX_NAME_BYTES: usize = 255;

/// The most filters under one name. Each keeps its own acknowledgements.
pub const MAX_NAMED_FILTERS: usize = 256;

/// The most ranges of acknowledged events in one frame, which is also the most events that may wait
/// behind busy keys in one subscriber. Events beyond them count as unacknowledged until a hole
/// closes, so at worst they come again.
pub const MAX_ACKED_RANGES: usize = 65_536;

/// The most events that one member of a group holds, so that a list of them fits a frame.
pub const MAX_MEMBER_EVENTS: usize = 32_768;

/// As much of an error's text as a dead letter or a worker's status keeps.
pub const MAX_ERROR_BYTES: usize = KIB;

/// What the broker may add to the metadata of an event on its own topics: a topic and an error.
pub const ADDED_METADATA_BYTES: usize = 8 * KIB;

/// The most workers under one supervisor, so that their statuses fit a frame.
pub const MAX_SUPERVISED_WORKERS: usize = 1024;

/// The most that one worker's settings take, keys included.
pub const MAX_SETTINGS_BYTES: usize = 16 * KIB;
