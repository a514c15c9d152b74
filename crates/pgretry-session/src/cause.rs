//! Why an attempt failed.

use std::sync::Arc;

use pgretry_core::sqlstate::ADMIN_SHUTDOWN;
use pgretry_core::{Cause, ServerError};

use crate::protocol::frame::Frame;
use crate::protocol::reply;

/// The owned form of a [`Cause`].
#[derive(Clone, Debug)]
pub(crate) enum FailureCause {
    /// The error, and its message as the client would get it.
    Server(Arc<(ServerError, Frame)>),
    Lost,
    TimedOut,
    NodeReadOnly,
    WitnessRefused,
}

impl FailureCause {
    pub(crate) fn server(error: ServerError, frame: &Frame) -> Self {
        let frame = if frame.is_whole() { frame.detached() } else { reply::write_error(&error) };
        Self::Server(Arc::new((error, frame)))
    }

    pub(crate) fn as_cause(&self) -> Cause<'_> {
        match self {
            Self::Server(server) => Cause::Server(&server.0),
            Self::Lost => Cause::ConnectionLost,
            Self::TimedOut => Cause::TimedOut,
            Self::NodeReadOnly => Cause::NodeReadOnly,
            Self::WitnessRefused => Cause::LedgerChanged,
        }
    }

    /// The server's ErrorResponse, if there was one.
    pub(crate) fn frame(&self) -> Option<&Frame> {
        match self {
            Self::Server(server) => Some(&server.1),
            _ => None,
        }
    }

    pub(crate) fn is_fatal_error(&self) -> bool {
        matches!(self, Self::Server(server) if server.0.is_fatal())
    }

    /// `pg_terminate_backend` and a shutdown give the same code.
    pub(crate) fn may_be_kill(&self) -> bool {
        matches!(self, Self::Server(server) if server.0.sqlstate() == ADMIN_SHUTDOWN)
    }
}
