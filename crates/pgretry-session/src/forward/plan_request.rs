//! Deciding whether the next request can be looked at, from the protocol's state alone.

use crate::protocol::tag::RequestTag;

/// The most requests whose replies are outstanding.
const MAX_OUTSTANDING: usize = 4096;

#[derive(Clone, Copy, Default)]
pub(super) struct RequestFacts {
    /// The proxy has answered with an error, so it ignores the client until a Sync.
    pub(super) proxy_skips: bool,
    /// The server does the same.
    pub(super) server_skips: bool,
    /// The connection is being drained or restored.
    pub(super) is_resyncing: bool,
    pub(super) is_copying_in: bool,
    /// The latest Execute may start a COPY, which changes what the next message means.
    pub(super) may_start_copy: bool,
    pub(super) outstanding: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RequestPlan {
    /// Handle it by its type.
    Dispatch,
    /// Keep it for a replay, and do not send it.
    Record,
    /// Neither send nor keep it.
    Discard,
    /// Send it as part of a COPY.
    Copy,
    /// Answer it with ReadyForQuery, and listen to the client again.
    EndSkipping,
    AwaitReplies,
    AwaitResync,
    Terminate,
    RefuseDuringCopy,
}

pub(super) fn plan_request(tag: RequestTag, facts: RequestFacts) -> RequestPlan {
    use RequestTag::{CopyData, CopyDone, CopyFail, Flush, Sync, Terminate};
    let is_quiet = facts.outstanding == 0;
    match tag {
        Terminate => RequestPlan::Terminate,
        Sync if facts.proxy_skips => RequestPlan::EndSkipping,
        _ if facts.proxy_skips => RequestPlan::Discard,
        _ if facts.is_resyncing => RequestPlan::AwaitResync,
        CopyData | CopyDone | CopyFail if facts.is_copying_in => RequestPlan::Copy,
        // The server ignores them only while it copies, which it may have stopped doing.
        Sync | Flush if facts.is_copying_in => RequestPlan::Record,
        _ if facts.is_copying_in => RequestPlan::RefuseDuringCopy,
        // The server ignores what comes after a COPY has ended.
        CopyData | CopyDone | CopyFail if is_quiet => RequestPlan::Discard,
        CopyData | CopyDone | CopyFail => RequestPlan::AwaitReplies,
        _ if facts.outstanding >= MAX_OUTSTANDING => RequestPlan::AwaitReplies,
        _ if facts.may_start_copy && !is_quiet => RequestPlan::AwaitReplies,
        Sync => RequestPlan::Dispatch,
        _ if facts.server_skips => RequestPlan::Record,
        _ => RequestPlan::Dispatch,
    }
}

#[cfg(test)]
mod tests {
    use super::RequestPlan::*;
    use super::*;

    #[test]
    fn plans() {
        let quiet = RequestFacts::default();
        let busy = RequestFacts { outstanding: 1, ..quiet };
        let copying = RequestFacts { is_copying_in: true, ..busy };
        let proxy_skips = RequestFacts { proxy_skips: true, is_resyncing: true, ..quiet };
        let server_skips = RequestFacts { server_skips: true, ..quiet };
        for (tag, facts, plan) in [
            (RequestTag::Bind, busy, Dispatch),
            (RequestTag::Bind, RequestFacts { outstanding: 4096, ..quiet }, AwaitReplies),
            (RequestTag::Bind, RequestFacts { is_resyncing: true, ..quiet }, AwaitResync),
            (RequestTag::Query, proxy_skips, Discard),
            (RequestTag::Sync, proxy_skips, EndSkipping),
            (RequestTag::Terminate, proxy_skips, Terminate),
            (RequestTag::Query, server_skips, Record),
            (RequestTag::Sync, server_skips, Dispatch),
            (RequestTag::Sync, RequestFacts { may_start_copy: true, ..busy }, AwaitReplies),
            (RequestTag::Sync, RequestFacts { may_start_copy: true, ..quiet }, Dispatch),
            (RequestTag::Sync, copying, Record),
            (RequestTag::CopyData, copying, Copy),
            (RequestTag::Query, copying, RefuseDuringCopy),
            (RequestTag::CopyData, busy, AwaitReplies),
            (RequestTag::CopyDone, quiet, Discard),
        ] {
            assert_eq!(plan_request(tag, facts), plan, "{tag:?}");
        }
    }
}
