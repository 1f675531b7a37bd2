//! What Holdline's broker and clients agree on. This crate opens no socket and reads no clock.
//! `docs/protocol.md` describes the same bytes for other languages.
//!
//! | Module | Job |
//! |---|---|
//! | [`topic`] | Topics and the filters that match them |
//! | [`trie`] | Matching one topic against many filters |
//! | [`batch`] | The one encoding of events, for wire, disk and delivery |
//! | [`position`] | Places in the log |
//! | [`named`] | Named subscriptions, and the commands that manage them |
//! | [`group`] | Sharing one among several members |
//! | [`dead_letter`] | The events that one has given up on |
//! | [`worker`] | The status and orders of workers |
//! | [`report`] | What a broker says of itself |
//! | [`frame`] | The messages of a connection |
//! | [`login`] | The first two of them, and tokens |
//! | [`control`] | Their serialisation |
//! | [`codec`] | Frames to bytes and back |
//! | [`link`] | The codec over any byte stream |
//! | [`pipe`], `inbound`, [`outbound`] | That stream, with what it has read and has yet to write |
//! | [`meter`] | Counting its bytes beneath TLS |
//! | [`json`] | Events and listings as JSON |
//! | [`error`] | Numbered errors |
//! | [`address`] | Broker URLs |
//! | [`limits`] | Every size that a peer may rely on |

pub mod address;
pub mod batch;
pub mod codec;
pub mod control;
pub mod dead_letter;
pub mod error;
pub mod frame;
pub mod group;
mod inbound;
pub mod json;
pub mod limits;
pub mod link;
pub mod login;
pub mod meter;
pub mod named;
pub mod outbound;
pub mod pipe;
pub mod position;
pub mod report;
pub mod topic;
pub mod trie;
pub mod worker;
