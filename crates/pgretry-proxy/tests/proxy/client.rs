//! A client that sends messages written as text. It shares no code with the proxy.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Client {
    pub(crate) stream: BufReader<TcpStream>,
    key: Vec<u8>,
    /// The last error's fields, separated by spaces.
    pub(crate) error: String,
    /// Of the first 100 rows since it was emptied.
    pub(crate) first_columns: Vec<String>,
}

pub(crate) fn packet(code: u32, rest: &[u8]) -> Vec<u8> {
    [&(rest.len() as u32 + 8).to_be_bytes(), &code.to_be_bytes(), rest].concat()
}

pub(crate) fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// `Q sql`, `P [name: ]sql`, `B [statement][>portal][=value]..`, `D [S][name]`, `E [limit] [portal]`,
/// `C statement`, `F oid`, `d line`, `c`, `f why`, `S` and `H`, separated by ` | `.
pub(crate) fn encode(script: &str) -> Vec<u8> {
    let one = |line: &str| {
        let (tag, rest) = (line.as_bytes()[0], line[1..].trim_start());
        let body = match tag {
            b'Q' | b'f' => format!("{rest}\0").into_bytes(),
            b'P' => {
                let (name, sql) = rest.split_once(": ").unwrap_or(("", rest));
                format!("{name}\0{sql}\0\0\0").into_bytes()
            }
            b'B' => {
                let mut values = rest.split('=');
                let names = values.next().unwrap();
                let (statement, portal) = names.split_once('>').unwrap_or((names, ""));
                let mut body = format!("{portal}\0{statement}\0\0\0").into_bytes();
                body.extend((values.clone().count() as u16).to_be_bytes());
                for value in values {
                    body.extend((value.len() as u32).to_be_bytes().iter().chain(value.as_bytes()));
                }
                [body, vec![0; 2]].concat()
            }
            b'D' if rest.starts_with('S') => format!("{rest}\0").into_bytes(),
            b'D' => format!("P{rest}\0").into_bytes(),
            b'E' => {
                let (limit, portal) = rest.split_once(' ').unwrap_or((rest, ""));
                [portal.as_bytes(), b"\0", &limit.parse().unwrap_or(0_u32).to_be_bytes()].concat()
            }
            b'C' => format!("S{rest}\0").into_bytes(),
            b'F' => [&rest.parse::<u32>().unwrap().to_be_bytes()[..], &[0; 6]].concat(),
            b'd' => format!("{rest}\n").into_bytes(),
            _ => Vec::new(),
        };
        message(tag, &body)
    };
    script.split(" | ").filter(|line| !line.is_empty()).flat_map(one).collect()
}

impl Client {
    pub(crate) async fn dial(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self {
            stream: BufReader::new(stream),
            key: Vec::new(),
            error: String::new(),
            first_columns: Vec::new(),
        }
    }

    pub(crate) async fn start(address: SocketAddr, parameters: &str) -> Self {
        let mut client = Self::dial(address).await;
        client.write(&packet(3 << 16, format!("{parameters}\0\0").as_bytes())).await;
        client
    }

    pub(crate) async fn log_in(address: SocketAddr, user: &str, database: &str) -> Self {
        let mut client = Self::start(address, &format!("user\0{user}\0database\0{database}")).await;
        let greeting = client.until_ready().await;
        assert!(greeting.ends_with("K | Z I"), "{greeting}: {}", client.error);
        client
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).await.unwrap();
    }

    pub(crate) async fn send(&mut self, script: &str) {
        self.write(&encode(script)).await;
    }

    /// The next message, or `closed`.
    pub(crate) async fn next(&mut self) -> String {
        let reading = async {
            let tag = self.stream.read_u8().await?;
            let mut body = vec![0; self.stream.read_u32().await? as usize - 4];
            self.stream.read_exact(&mut body).await.map(|_| (tag, body))
        };
        let read = tokio::time::timeout(PATIENCE, reading).await.expect("no reply comes");
        let Ok((tag, body)) = read else { return "closed".to_owned() };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace('\0', " ");
        let field = |name| {
            let mut fields = body.split(|byte| *byte == 0);
            text(fields.find_map(|field| field.strip_prefix(&[name])).unwrap_or_default())
        };
        let rest = match tag {
            b'D' if body.len() == 2 => String::new(),
            b'D' => {
                let length = u32::from_be_bytes(*body[2..].first_chunk().unwrap()) as usize;
                let first = body[6..].get(..length).filter(|_| self.first_columns.len() < 100);
                self.first_columns.extend(first.map(text));
                text(&body[6..])
            }
            b'C' | b'Z' | b'S' | b'd' => text(&body),
            b'A' => text(&body[4..]),
            b'v' => text(&body[8..]),
            b'N' => field(b'M'),
            b'E' => {
                self.error = text(&body);
                format!("{}{}", field(b'C'), if field(b'S') == "FATAL" { " FATAL" } else { "" })
            }
            b'K' => {
                self.key = body;
                String::new()
            }
            _ => String::new(),
        };
        format!("{} {rest}", char::from(tag)).trim_end().to_owned()
    }

    pub(crate) async fn until_ready(&mut self) -> String {
        let mut replies = vec![self.next().await];
        while replies.last().is_some_and(|last| !last.starts_with('Z') && last != "closed") {
            replies.push(self.next().await);
        }
        replies.join(" | ")
    }

    /// Gives the replies up to the next ReadyForQuery.
    pub(crate) async fn ask(&mut self, script: &str) -> String {
        self.send(script).await;
        self.until_ready().await
    }

    /// Lines that start with `>` are sent, and those with `<` must come back.
    pub(crate) async fn play(&mut self, script: &str) {
        for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
            match line.split_at(2) {
                ("> ", requests) => self.send(requests).await,
                (_, replies) => {
                    for (at, wanted) in replies.split(" | ").enumerate() {
                        let got = self.next().await;
                        assert_eq!(got, wanted, "reply {at} of {line}; {}\n{script}", self.error);
                    }
                }
            }
        }
    }

    /// Hangs up as a process does that is killed with bytes unread.
    pub(crate) fn reset(self) {
        socket2::SockRef::from(self.stream.get_ref()).set_linger(Some(Duration::ZERO)).unwrap();
    }

    pub(crate) fn process_id(&self) -> u32 {
        u32::from_be_bytes(*self.key.first_chunk().unwrap())
    }

    /// Returns once the request has been acknowledged.
    pub(crate) async fn cancel(&self) {
        let mut other = Self::dial(self.stream.get_ref().peer_addr().unwrap()).await;
        other.write(&packet(80_877_102, &self.key)).await;
        assert_eq!(other.next().await, "closed");
    }
}
