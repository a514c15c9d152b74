//! The client's requests: those to come, and those of the open transaction.

use std::collections::VecDeque;

use crate::env::SessionEnv;
use crate::protocol::frame::{Frame, Framer, Malformed, Piece, SMALL_BUFFER, Sender};

/// What recording a request costs beyond its bytes.
const OVERHEAD: usize = 64;

/// Room for this many requests is kept from one transaction to the next.
const USUAL_LENGTH: usize = 32;

pub(crate) struct RequestLog<'e> {
    env: &'e dyn SessionEnv,
    limit: usize,
    framer: Framer,
    /// What is to be replayed, and then what has been looked at and not taken.
    next: VecDeque<Piece>,
    /// `None` once a request of this transaction could not be recorded.
    recorded: Option<Vec<Frame>>,
    size: usize,
    reserved: usize,
    /// What is reserved for replies that a replay needs.
    for_replies: usize,
    taken: usize,
    /// The framer needs more bytes before it has another piece.
    is_starved: bool,
    is_closed: bool,
}

impl<'e> RequestLog<'e> {
    pub(crate) fn new(env: &'e dyn SessionEnv, limit: usize) -> Self {
        Self {
            env,
            limit,
            framer: Framer::new(Sender::Client),
            next: VecDeque::new(),
            recorded: Some(Vec::new()),
            size: 0,
            reserved: 0,
            for_replies: 0,
            taken: 0,
            is_starved: true,
            is_closed: false,
        }
    }

    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        self.framer.feed(bytes);
        self.is_starved = false;
    }

    /// The client sends no more.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(crate) fn wants_bytes(&self) -> bool {
        !self.is_closed && (self.is_starved || self.framer.unread().len() < SMALL_BUFFER)
    }

    pub(crate) fn is_inside_message(&self) -> bool {
        self.framer.is_inside_message()
    }

    pub(crate) fn peek(&mut self) -> Result<Option<Piece>, Malformed> {
        if self.next.is_empty() {
            let piece = self.framer.take()?;
            self.is_starved = piece.is_none();
            let Some(piece) = piece else { return Ok(None) };
            self.next.push_back(piece);
        }
        Ok(self.next.front().cloned())
    }

    /// Moves past the piece that [`peek`](Self::peek) gave.
    pub(crate) fn take(&mut self) {
        let Some(Piece::Start(frame)) = self.next.pop_front() else { return };
        self.taken += 1;
        self.size = self.size.saturating_add(frame.bytes().len() + OVERHEAD);
        let fits = self.recorded.is_some() && frame.is_whole() && self.make_room();
        match &mut self.recorded {
            Some(recorded) if fits => recorded.push(frame),
            _ => self.stop_recording(),
        }
    }

    /// Moves past a piece that the server never gets, and that a replay does not need.
    pub(crate) fn skip(&mut self) {
        self.next.pop_front();
    }

    fn make_room(&mut self) -> bool {
        let lacking = self.size.saturating_sub(self.reserved);
        let fits = self.size <= self.limit && (lacking == 0 || self.env.reserve(lacking));
        self.reserved += if fits { lacking } else { 0 };
        fits
    }

    /// Reserves room for a reply that a replay needs. Replies have a limit of their own, so that they
    /// never keep a request from being recorded.
    pub(crate) fn make_room_for_reply(&mut self, reply: &Frame) -> bool {
        let size = reply.bytes().len() + OVERHEAD;
        let fits = self.for_replies + size <= self.limit && self.env.reserve(size);
        self.for_replies += if fits { size } else { 0 };
        fits
    }

    fn stop_recording(&mut self) {
        self.recorded = None;
        self.env.release(std::mem::take(&mut self.reserved));
    }

    /// How many requests of this transaction have been taken.
    pub(crate) fn taken(&self) -> usize {
        self.taken
    }

    pub(crate) fn recorded(&self) -> &[Frame] {
        self.recorded.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.recorded.is_some()
    }

    /// Goes back to the transaction's first request.
    pub(crate) fn rewind(&mut self) {
        if let Some(recorded) = &mut self.recorded {
            for frame in recorded.drain(..).rev() {
                self.next.push_front(Piece::Start(frame));
            }
            self.size = 0;
            self.taken = 0;
        }
    }

    /// Moves on until `count` requests of this transaction have been taken.
    pub(crate) fn skip_to(&mut self, count: usize) {
        let lacking = count.saturating_sub(self.taken).min(self.next.len());
        self.next.drain(..lacking);
        self.taken += lacking;
    }

    /// Starts a new transaction.
    pub(crate) fn clear(&mut self) {
        let mut recorded = self.recorded.take().unwrap_or_default();
        recorded.clear();
        recorded.shrink_to(USUAL_LENGTH);
        self.env
            .release(std::mem::take(&mut self.reserved) + std::mem::take(&mut self.for_replies));
        self.recorded = Some(recorded);
        self.size = 0;
        self.taken = 0;
        self.next.shrink_to(self.next.len().max(USUAL_LENGTH));
    }

    pub(crate) fn shrink(&mut self) {
        self.framer.shrink();
    }
}

impl Drop for RequestLog<'_> {
    fn drop(&mut self) {
        self.clear();
    }
}
