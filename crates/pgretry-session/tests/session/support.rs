//! An environment without I/O, and messages written as text.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use pgretry_core::{Answer, Breaker, Cause, Policy, ServerError};
use pgretry_session::{
    ActionResult, CommitEvidence, Feedback, Frame, Framer, Piece, Sender, ServerInfo, Session,
    SessionEnv, SessionEvent, SessionOptions, WitnessPlan, WitnessSql, read_error, write_error,
};
use pgretry_sql::Effects;

pub(crate) struct TestEnv {
    pub(crate) policy: Policy,
    pub(crate) now: Mutex<Duration>,
    breaker: Mutex<Breaker>,
    pub(crate) room: AtomicUsize,
    pub(crate) hidden: AtomicUsize,
    pub(crate) kept_ids: AtomicUsize,
    pub(crate) left_in_doubt: Mutex<Vec<u32>>,
}

pub(crate) const ROOM: usize = 16 << 20;

impl TestEnv {
    pub(crate) fn new() -> Self {
        Self::with_policy(Policy::default())
    }

    pub(crate) fn with_policy(policy: Policy) -> Self {
        let breaker = Mutex::new(Breaker::new(&policy));
        Self {
            policy,
            now: Mutex::default(),
            breaker,
            room: ROOM.into(),
            hidden: 0.into(),
            kept_ids: 0.into(),
            left_in_doubt: Mutex::default(),
        }
    }

    /// A session whose greeting the client has read.
    pub(crate) fn session(&self, options: SessionOptions) -> Session<'_> {
        self.session_on(ServerInfo::default(), options)
    }

    pub(crate) fn session_on(&self, server: ServerInfo, options: SessionOptions) -> Session<'_> {
        let mut session = Session::new(self, &self.policy, options, server, &[0; 8], 7);
        session.wrote_to_client(usize::MAX);
        session
    }

    pub(crate) fn pass_time_until(&self, time: Duration) {
        let mut now = self.now.lock().unwrap();
        *now = time.max(*now);
    }
}

impl SessionEnv for TestEnv {
    fn now(&self) -> Duration {
        *self.now.lock().unwrap()
    }

    fn describe_outage(&self) -> String {
        "db1:5432: refused".to_owned()
    }

    fn with_breaker(&self, act: &mut dyn FnMut(Duration, &mut Breaker)) {
        act(self.now(), &mut self.breaker.lock().unwrap());
    }

    fn routine(&self, name: &str) -> Option<Effects> {
        match name {
            "writes" => Some(Effects::WRITES),
            "reads" => Some(Effects::empty()),
            _ => None,
        }
    }

    fn reserve(&self, bytes: usize) -> bool {
        self.room.try_update(Relaxed, Relaxed, |room| room.checked_sub(bytes)).is_ok()
    }

    fn release(&self, bytes: usize) {
        self.room.fetch_add(bytes, Relaxed);
    }

    fn learn(&self, feedback: Feedback<'_>) {
        if let Feedback::LeftInDoubt(evidence) = feedback {
            self.left_in_doubt.lock().unwrap().push(token_of(evidence));
        }
    }

    fn observe(&self, event: SessionEvent<'_>) {
        self.hidden.fetch_add(matches!(event, SessionEvent::Hidden).into(), Relaxed);
        self.kept_ids.fetch_add(matches!(event, SessionEvent::KeyKept).into(), Relaxed);
    }
}

pub(crate) fn marker(sql: &str, token: u32) -> ActionResult<'static> {
    let statements = [(sql.into(), 0)].into();
    let sql = WitnessSql { statements, values: Vec::new(), in_savepoint: 0 };
    ActionResult::CommitPlanned(WitnessPlan::Marker(sql, CommitEvidence::new(token)))
}

/// With a check in a savepoint, and its token as a parameter.
pub(crate) fn checked_marker(token: u32) -> ActionResult<'static> {
    let statements = [("CHECK".into(), 0), ("MARK".into(), 1)].into();
    let sql = WitnessSql { statements, values: vec![token.to_string()], in_savepoint: 1 };
    ActionResult::CommitPlanned(WitnessPlan::Marker(sql, CommitEvidence::new(token)))
}

pub(crate) fn probe(sql: &str) -> ActionResult<'static> {
    let statements = [(sql.into(), 0)].into();
    let sql = WitnessSql { statements, values: Vec::new(), in_savepoint: 0 };
    ActionResult::CommitPlanned(WitnessPlan::Probe(sql, CommitEvidence::new(0_u32)))
}

pub(crate) fn settled(answer: Answer) -> ActionResult<'static> {
    ActionResult::Settled { answer, ticket: None }
}

/// To a database with no trigger, view or routine.
pub(crate) fn connected(server: ServerInfo) -> ActionResult<'static> {
    ActionResult::Connected(server, Some(Default::default()))
}

pub(crate) fn reaches_nothing() -> ActionResult<'static> {
    ActionResult::ReachRead(Some(Default::default()))
}

pub(crate) fn refused() -> ActionResult<'static> {
    ActionResult::NotConnected { cause: Cause::ConnectionLost, message: "refused".into() }
}

/// The token of a [`marker`], or the number that a [`probe`] returned.
pub(crate) fn token_of(evidence: &CommitEvidence) -> u32 {
    evidence.probed().and_then(|id| id.parse().ok()).unwrap_or(*evidence.witness().unwrap())
}

/// The whole messages in a stream.
pub(crate) struct Messages {
    framer: Framer,
    partial: Option<(u8, Vec<u8>)>,
}

impl Messages {
    pub(crate) fn from(sender: Sender) -> Self {
        Self { framer: Framer::new(sender), partial: None }
    }

    pub(crate) fn read(&mut self, bytes: &[u8]) -> Vec<Frame> {
        self.framer.feed(bytes);
        let mut frames = Vec::new();
        while let Some(piece) = self.framer.take().expect("the proxy wrote a malformed message") {
            match piece {
                Piece::Start(frame) => self.partial = Some((frame.tag(), frame.body().to_vec())),
                Piece::More(bytes) => self.partial.as_mut().unwrap().1.extend(bytes),
            }
            let whole = self.partial.take_if(|_| !self.framer.is_inside_message());
            frames.extend(whole.map(|(tag, body)| Frame::new(tag, &[&body])));
        }
        frames
    }
}

/// The texts in a message's body.
pub(crate) fn texts(frame: &Frame) -> Vec<String> {
    let texts = frame.body().split(|byte| *byte == 0);
    texts.map(|text| String::from_utf8_lossy(text).into_owned()).collect()
}

/// Requests such as `P s: SELECT 1 | B s | D | E | S`, on the unnamed portal.
pub(crate) fn requests(script: &str) -> Vec<u8> {
    encode(script, |tag, rest| match tag {
        b'Q' | b'f' => Frame::new(tag, &[rest.as_bytes(), b"\0"]),
        b'P' => {
            let (name, sql) = rest.split_once(": ").unwrap_or(("", rest));
            Frame::new(tag, &[name.as_bytes(), b"\0", sql.as_bytes(), &[0; 3]])
        }
        b'B' => Frame::new(tag, &[b"\0", rest.as_bytes(), &[0; 7]]),
        b'D' => Frame::new(tag, &[b"P\0"]),
        b'E' => Frame::new(tag, &[&[0; 5]]),
        b'C' => Frame::new(tag, &[b"S", rest.as_bytes(), b"\0"]),
        _ => Frame::new(tag, &[rest.as_bytes()]),
    })
}

/// Replies such as `1 | 2 | D 7 | C SELECT 1 | E 40001 | E 57P01 FATAL | Z I`.
pub(crate) fn replies(script: &str) -> Vec<u8> {
    encode(script, |tag, rest| match tag {
        b'C' => Frame::new(tag, &[rest.as_bytes(), b"\0"]),
        b'D' => Frame::new(tag, &[&[0, 1], &(rest.len() as u32).to_be_bytes(), rest.as_bytes()]),
        b'E' => write_error(&ServerError::new(&rest[..5], "no").with_fatal(rest.len() > 5)),
        _ => Frame::new(tag, &[rest.as_bytes()]),
    })
}

fn encode(script: &str, message: impl Fn(u8, &str) -> Frame) -> Vec<u8> {
    let lines = script.split(" | ").filter(|line| !line.is_empty());
    let frames = lines.map(|line| message(line.as_bytes()[0], line[1..].trim_start()));
    frames.map(|frame| frame.bytes().to_vec()).collect::<Vec<_>>().concat()
}

pub(crate) fn show_reply(frame: &Frame) -> String {
    let rest = match frame.tag() {
        b'D' => String::from_utf8_lossy(&frame.body()[6..]).into_owned(),
        b'E' => {
            let error = read_error(frame);
            format!("{}{}", error.sqlstate(), if error.is_fatal() { " FATAL" } else { "" })
        }
        _ => texts(frame).swap_remove(0),
    };
    format!("{} {rest}", char::from(frame.tag())).trim_end().to_owned()
}

/// As [`requests`] reads them. The messages that run a statement of the proxy's own are `own SQL`, or
/// `again` if it was prepared before.
pub(crate) fn show_requests(frames: &[Frame]) -> String {
    let mut shown: Vec<String> = Vec::new();
    let mut follows_parse = false;
    for frame in frames {
        let texts = texts(frame);
        let is_own = texts[0].contains("pgretry_") && frame.tag() != b'Q';
        let rest = match frame.tag() {
            b'P' if !texts[0].is_empty() && !is_own => format!("{}: {}", texts[0], texts[1]),
            b'P' | b'B' => texts[1].clone(),
            b'C' | b'D' => texts[0][1..].to_owned(),
            _ => texts[0].clone(),
        };
        match (frame.tag(), shown.last_mut()) {
            (b'B', Some(parse)) if is_own && follows_parse => parse.replace_range(..1, "own"),
            (b'B', _) if is_own => shown.push("again".to_owned()),
            (b'C' | b'E', _) if is_own => {}
            (tag, _) => shown.push(format!("{} {rest}", char::from(tag)).trim_end().to_owned()),
        }
        follows_parse = frame.tag() == b'P';
    }
    shown.join(" | ")
}
