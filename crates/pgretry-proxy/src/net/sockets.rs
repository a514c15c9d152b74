//! The sockets at which clients arrive.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;

use tokio::net::TcpListener;

use self::local::{LocalListener, LocalSocket};

/// A client's socket. It belongs to no runtime, so that the thread that serves it can watch it.
pub(crate) enum AcceptedSocket {
    Tcp(TcpStream),
    Local(LocalSocket),
}

pub(crate) struct Sockets {
    pub(crate) address: SocketAddr,
    tcp: TcpListener,
    local: Option<LocalListener>,
}

impl Sockets {
    /// A Unix socket in `folder` gets the name under which libpq looks for this port.
    pub(crate) async fn open(listen: SocketAddr, folder: Option<&Path>) -> io::Result<Self> {
        let tcp = TcpListener::bind(listen).await.map_err(|error| cannot_listen(listen, error))?;
        let address = tcp.local_addr()?;
        let path = folder.map(|folder| folder.join(format!(".s.PGSQL.{}", address.port())));
        let bind = |path: &Path| {
            LocalListener::bind(path).map_err(|error| cannot_listen(path.display(), error))
        };
        Ok(Self { address, tcp, local: path.as_deref().map(bind).transpose()? })
    }

    pub(crate) async fn accept(&self) -> io::Result<AcceptedSocket> {
        let local = async { Some(self.local.as_ref()?.accept().await) };
        tokio::select! {
            accepted = self.tcp.accept() => accepted?.0.into_std().map(AcceptedSocket::Tcp),
            Some(accepted) = local => accepted.map(AcceptedSocket::Local),
        }
    }
}

fn cannot_listen(place: impl std::fmt::Display, error: io::Error) -> io::Error {
    let is_taken = error.kind() == io::ErrorKind::AddrInUse;
    let remedy = if is_taken { "; choose another port, or 0 for a free one" } else { "" };
    io::Error::new(error.kind(), format!("cannot listen on {place}: {error}{remedy}"))
}

#[cfg(unix)]
mod local {
    use std::fs::{self, Permissions};
    use std::io;
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};
    use std::os::unix::net::UnixStream;
    use std::path::{Path, PathBuf};

    use tokio::net::UnixListener;

    use crate::net::stream::Stream;

    pub(super) struct LocalListener(UnixListener, PathBuf);

    pub(crate) struct LocalSocket(UnixStream);

    impl LocalSocket {
        pub(crate) fn into_stream(self) -> io::Result<Stream> {
            tokio::net::UnixStream::from_std(self.0).map(Stream::new)
        }
    }

    impl LocalListener {
        /// Replaces only a socket at which nobody listens, as a killed process leaves.
        pub(super) fn bind(path: &Path) -> io::Result<Self> {
            if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
                && UnixStream::connect(path)
                    .is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
            {
                fs::remove_file(path)?;
            }
            let listener = Self(UnixListener::bind(path)?, path.to_owned());
            // As with PostgreSQL, the folder decides who may connect.
            fs::set_permissions(path, Permissions::from_mode(0o777)).map(|()| listener)
        }

        pub(super) async fn accept(&self) -> io::Result<LocalSocket> {
            self.0.accept().await?.0.into_std().map(LocalSocket)
        }
    }

    impl Drop for LocalListener {
        fn drop(&mut self) {
            drop(fs::remove_file(&self.1));
        }
    }
}

#[cfg(not(unix))]
mod local {
    use std::io;

    pub(super) enum LocalListener {}

    pub(crate) enum LocalSocket {}

    impl LocalSocket {
        pub(crate) fn into_stream(self) -> io::Result<crate::net::stream::Stream> {
            match self {}
        }
    }

    impl LocalListener {
        pub(super) fn bind(_: &std::path::Path) -> io::Result<Self> {
            Err(io::ErrorKind::Unsupported.into())
        }

        pub(super) async fn accept(&self) -> io::Result<LocalSocket> {
            match *self {}
        }
    }
}
