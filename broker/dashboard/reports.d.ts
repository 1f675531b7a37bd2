// What the admin routes answer, as far as the dashboard reads it. This is for the type checker.

export type Page<Row> = { total: number; rows: Row[] };
export type Problem = { critical: boolean; kind: string; text: string };
export type Pin = { kind: string; name: string | null; bytes: number };

export interface Status {
  version: string;
  uptime_ms: number;
  user: string | null;
  problems: Page<Problem>;
  connections: number;
  names: { subscriptions: number; workers: number } | null;
  broker: Figures | null;
  cluster: Cluster | null;
}

export interface Cluster {
  node: number;
  leader: number | null;
  term: number;
  nodes: Node[];
}

export interface Node {
  number: number;
  address: string;
  role: string;
  state: string;
  behind_events: number | null;
  connections: number | null;
}

export interface Figures {
  next_seq: number;
  unlisted_events: number;
  recent: Sample;
  disk: {
    used_bytes: number;
    max_bytes: number;
    free_bytes: number | null;
    backlog_quota_bytes: number;
    pins: Pin[];
  };
}

export interface Sample {
  time_ms: number;
  stored_per_second: number;
  stored_bytes_per_second: number;
  delivered_per_second: number;
  confirm_p50_us: number | null;
  confirm_p99_us: number | null;
}

export interface Subscription {
  name: string;
  owner: string | null;
  state: string;
  summary: string;
  filters: string[];
  backlog_events: number;
  backlog_bytes: number;
  backlog_age_ms: number | null;
  counting: boolean;
  overflowing: boolean;
}

export interface Worker {
  name: string;
  process: string;
  state: string;
  summary: string;
  troubled: boolean;
  gone: boolean;
  desired: string;
  queue_length: number;
  restarts: number;
  last_success_at: string | null;
  last_error: string | null;
  last_error_at: string | null;
}

export interface Client {
  label: string;
  role: string;
  user: string | null;
  address: string | null;
  transport: string;
  name: string | null;
  filters: string[];
  reconnects: number | null;
  lease_ms: number | null;
}

export interface Connection extends Client {
  connected_ms: number;
  silent_ms: number;
  events: number;
  behind_ms: number | null;
  waiting: string | null;
}

export interface Departure extends Client {
  gone_ms: number;
  reason: string;
  fault: boolean;
}

export interface Topic {
  topic: string;
  events_per_second: number;
  bytes_per_second: number;
  events: number;
  bytes: number;
  idle_ms: number;
}

export interface Letter {
  seq: number;
  rejected_at: string;
  attempts: number;
  error: string;
  topic: string;
  payload?: string;
  payload_base64?: string;
}
