//! A connection up to its startup message.

use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, BufMut, BytesMut};
use tokio::net::TcpStream;

use super::fault::Fault;
use super::link::{Side, pause};
use super::request::Request;
use super::session::Session;
use super::shared::{Shared, Target};
use super::wire::Ended;

const CANCEL: u32 = 80_877_102;
const SSL: u32 = 80_877_103;
const GSS: u32 = 80_877_104;
/// PostgreSQL's own limit.
const MAX_STARTUP: usize = 10_000;

pub(super) async fn serve(
    stream: TcpStream,
    shared: &Shared,
    target: &Target,
    number: u64,
) -> Result<(), Ended> {
    let mut client = Side::new(stream);
    let mut startup = loop {
        match packet(&mut client).await? {
            (SSL | GSS, _) => client.send(BytesMut::from("N")),
            (CANCEL, packet) => {
                let mut server = upstream(target).await?;
                server.send(packet);
                server.close_and_wait().await;
                return Ok(());
            }
            (_, packet) => break Request::startup(packet),
        }
    };
    shared.disguise.rename_settings(&mut startup.bytes);
    if shared.disguise.drops_parameters.load(Relaxed) {
        drop_custom_settings(&mut startup.bytes);
    }
    if let Some((name, value)) = &shared.disguise.setting {
        add_setting(&mut startup.bytes, name, value);
    }

    let mut firing = shared.fault_for(&startup, number);
    // These faults need no server, so they work while it is down too.
    if let Some(fired) = &firing {
        match &fired.fault {
            Fault::CutAfter | Fault::SilenceAfter | Fault::ErrorAfter(_) => {}
            Fault::CutBefore | Fault::Strand | Fault::DeliverLate => return Ok(()),
            Fault::Delay(time) => {
                fired.took_effect();
                pause(*time).await;
                firing = None;
            }
            Fault::Error(error) => {
                client.send(error.clone().fatal().encode());
                client.close().await;
                return Ok(());
            }
            Fault::Silence => {
                fired.took_effect();
                let ignore = async {
                    while !client.closed {
                        client.step(true).await;
                        client.input.clear();
                    }
                };
                tokio::select! { () = ignore => {}, () = fired.released() => {} }
                return Ok(());
            }
        }
    }
    Session::new(client, upstream(target).await?, shared, number).run(startup, firing).await;
    Ok(())
}

fn add_setting(startup: &mut BytesMut, name: &str, value: &str) {
    startup.truncate(startup.len() - 1);
    startup.put_slice(format!("{name}\0{value}\0\0").as_bytes());
    let length = startup.len() as u32;
    startup[..4].copy_from_slice(&length.to_be_bytes());
}

fn drop_custom_settings(startup: &mut BytesMut) {
    let parameters = startup.split_off(8);
    startup.put_u8(0);
    let mut texts = parameters[..].split(|byte| *byte == 0).map(String::from_utf8_lossy);
    while let (Some(name), Some(value)) = (texts.next(), texts.next()) {
        if !name.is_empty() && !name.contains('.') {
            add_setting(startup, &name, &value);
        }
    }
}

async fn upstream(target: &Target) -> Result<Side, Ended> {
    let (host, port) = &target.address;
    TcpStream::connect((host.as_str(), *port)).await.map(Side::new).map_err(|_| Ended)
}

/// Reads a message without a tag, and gives its code and all its bytes.
async fn packet(client: &mut Side) -> Result<(u32, BytesMut), Ended> {
    while !client.closed {
        if let Some(mut header) = client.input.get(..8) {
            let (length, code) = (header.get_u32() as usize, header.get_u32());
            if !(8..=MAX_STARTUP).contains(&length) {
                break;
            }
            if client.input.len() >= length {
                return Ok((code, client.input.split_to(length)));
            }
        }
        client.step(true).await;
    }
    Err(Ended)
}
