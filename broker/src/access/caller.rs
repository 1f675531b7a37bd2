//! One connection's login.

use std::sync::Arc;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::topic::Filter;

use super::Account;
use crate::limits::Limits;
use crate::memory::Payer;
use crate::statistics::Activity;

/// Whom a request is for. The calls that publish and subscribe each need one, so no front end can
/// leave out a rule or a limit.
#[derive(Clone)]
pub struct Caller {
    pub account: Arc<Account>,
    pub limits: Arc<Limits>,
    pub payer: Payer,
    pub activity: Arc<Activity>,
    pub is_mqtt: bool,
}

impl Caller {
    pub fn parse_filter(&self, text: String) -> Result<Filter, ProtocolError> {
        let filter =
            Filter::try_from(text).map_err(|error| ErrorCode::INVALID_FILTER.because(error))?;
        if self.limits.allows_topic(filter.as_str()) {
            return Ok(filter);
        }
        let Limits { topic_length, topic_depth, .. } = *self.limits;
        let detail =
            format_args!("this broker allows {topic_length} bytes and {topic_depth} levels");
        Err(ErrorCode::INVALID_FILTER.because(detail))
    }

    pub fn check_filter_count(&self, count: usize) -> Result<(), ProtocolError> {
        let most = self.limits.filters;
        if count <= most {
            return Ok(());
        }
        Err(ErrorCode::TOO_MANY_FILTERS
            .because(format_args!("a connection may have {most}; use wildcards")))
    }
}
