//! What a stand-in needs from its relay to pass for one node of a cluster.

use std::pin::Pin;

use bytes::{BufMut, BytesMut};

use super::fault::ServerError;
use super::request::{Ending, Request};
use super::session::Session;
use super::wire::{Ended, message};

pub(crate) type Pending<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

pub(crate) trait Node: Send + Sync {
    /// A setting that every session through this relay starts with.
    fn setting(&self) -> (&str, String);

    /// SQL that runs unseen in the client's transaction when a COMMIT arrives as a request of its
    /// own, before any fault can lose it.
    fn before_lone_commit(&self) -> &str;

    /// Takes the value that this SQL gave, unless that was NULL.
    fn saw_lone_commit(&self, value: String) -> Pending<'_>;
}

pub(super) fn add_setting(startup: &mut BytesMut, node: &dyn Node) {
    let (name, value) = node.setting();
    startup.truncate(startup.len() - 1);
    startup.put_slice(format!("{name}\0{value}\0\0").as_bytes());
    let length = startup.len() as u32;
    startup[..4].copy_from_slice(&length.to_be_bytes());
}

impl Session<'_> {
    /// Shows the node a request. An error means that the transaction can no longer commit.
    pub(super) async fn show(
        &mut self,
        node: &dyn Node,
        request: &Request,
    ) -> Result<Option<ServerError>, Ended> {
        if !request.control.commits || request.control.statements != 1 {
            return Ok(None);
        }
        self.catch_up().await?;
        if self.status != b'T' {
            return Ok(None);
        }
        // Named, because the client's COMMIT may be waiting in the unnamed statement.
        const NAME: &[u8] = b"pgretry_lab_node\0";
        for part in [
            message(b'C', &[b"S", NAME]),
            message(b'P', &[NAME, node.before_lone_commit().as_bytes(), &[0; 3]]),
            message(b'B', &[NAME, NAME, &[0; 6]]),
            message(b'E', &[NAME, &[0; 4]]),
            message(b'C', &[b"P", NAME]),
            message(b'S', &[]),
        ] {
            self.server.send(part);
        }
        let answer = self.answer(Ending::Sync, 1).await;
        if let Some(value) = answer.value {
            node.saw_lone_commit(value).await;
        }
        Ok(answer.error)
    }
}
