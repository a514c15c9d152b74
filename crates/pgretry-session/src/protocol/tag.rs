//! The type bytes of messages, by the names that PostgreSQL's manual gives them.

macro_rules! tags {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $byte:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum $name {
            $(#[doc = concat!("`", stringify!($byte), "`")] $variant = $byte,)*
            /// Any other byte. A [`Framer`](crate::Framer) refuses such a message.
            Unknown = 0,
        }

        impl From<u8> for $name {
            #[inline]
            fn from(byte: u8) -> Self {
                match byte {
                    $($byte => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }
        }

        impl From<$name> for u8 {
            fn from(tag: $name) -> Self {
                tag as Self
            }
        }
    };
}

tags! {
    /// The type of a message from a client that has logged in.
    RequestTag {
        Bind = b'B',
        Close = b'C',
        CopyData = b'd',
        CopyDone = b'c',
        CopyFail = b'f',
        Describe = b'D',
        Execute = b'E',
        Flush = b'H',
        FunctionCall = b'F',
        Parse = b'P',
        Query = b'Q',
        Sync = b'S',
        Terminate = b'X',
    }
}

tags! {
    /// The type of a message from a server.
    ReplyTag {
        Authentication = b'R',
        BackendKeyData = b'K',
        BindComplete = b'2',
        CloseComplete = b'3',
        CommandComplete = b'C',
        CopyBothResponse = b'W',
        CopyData = b'd',
        CopyDone = b'c',
        CopyInResponse = b'G',
        CopyOutResponse = b'H',
        DataRow = b'D',
        EmptyQueryResponse = b'I',
        ErrorResponse = b'E',
        FunctionCallResponse = b'V',
        NegotiateProtocolVersion = b'v',
        NoData = b'n',
        NoticeResponse = b'N',
        NotificationResponse = b'A',
        ParameterDescription = b't',
        ParameterStatus = b'S',
        ParseComplete = b'1',
        PortalSuspended = b's',
        ReadyForQuery = b'Z',
        RowDescription = b'T',
    }
}

impl RequestTag {
    /// Whether the replies to it end with ReadyForQuery.
    pub(crate) fn gets_ready(self) -> bool {
        matches!(self, Self::Query | Self::Sync | Self::FunctionCall)
    }

    /// Whether `reply` is the last reply to it. `None` if it has no such reply.
    pub(crate) fn is_ended_by(self, reply: ReplyTag) -> Option<bool> {
        use ReplyTag::*;
        match (self, reply) {
            (Self::Parse, ParseComplete)
            | (Self::Bind, BindComplete)
            | (Self::Close, CloseComplete)
            | (Self::Describe, RowDescription | NoData)
            | (Self::Execute, CommandComplete | EmptyQueryResponse | PortalSuspended)
            | (Self::Query | Self::FunctionCall | Self::Sync | Self::Flush, ReadyForQuery) => {
                Some(true)
            }
            (Self::Describe, ParameterDescription)
            | (Self::Query, RowDescription | CommandComplete | EmptyQueryResponse)
            | (
                Self::Query | Self::Execute,
                DataRow | CopyInResponse | CopyOutResponse | CopyData | CopyDone,
            )
            | (Self::FunctionCall, FunctionCallResponse) => Some(false),
            _ => None,
        }
    }
}
