//! A reliable byte stream over a remote terminal, for a backend that has no other binary path.
//!
//! Such a terminal begins with a shell's noise, drops a reader that falls behind, and replays nothing
//! after a reconnect. So bytes go in checked packets, each side keeps what the other has not
//! confirmed, and neither runs more than a window ahead.
//!
//! [`Tunnel`] is either end, and does no I/O. `terminal` drives the sandbox's.

mod terminal;

use prost::Message;
use sha2::{Digest, Sha256};

pub use self::terminal::run;

/// In reads of 4 KiB, this is half of what Daytona queues for a reader.
const WINDOW_BYTES: usize = 512 << 10;
const PACKET_BYTES: usize = 32 << 10;
const CHECKSUM_BYTES: usize = 8;
/// As in SLIP: `END` parts packets, and `ESCAPE` keeps it out of them.
const END: u8 = 0xc0;
const ESCAPE: u8 = 0xdb;
const ESCAPED: u8 = 0x20;

#[derive(Message)]
struct Packet {
    /// How many of the receiver's bytes the sender has passed on.
    #[prost(uint64, tag = 1)]
    confirmed: u64,
    /// How often the sender knows the link to have been made anew.
    #[prost(uint64, tag = 2)]
    reconnects: u64,
    /// Where `data` begins in the stream.
    #[prost(uint64, tag = 3)]
    offset: u64,
    #[prost(bytes = "vec", tag = 4)]
    data: Vec<u8>,
    /// The stream has ended, and all of it was confirmed.
    #[prost(bool, tag = 5)]
    is_closed: bool,
}

/// One end of a tunnel.
#[derive(Default)]
pub struct Tunnel {
    /// The bytes from offset `confirmed` on, of which `transmitted` are on their way.
    unconfirmed: Vec<u8>,
    confirmed: u64,
    transmitted: usize,
    /// The bytes from offset `delivered` on.
    undelivered: Vec<u8>,
    delivered: u64,
    partial: Vec<u8>,
    reconnects: u64,
    has_news: bool,
    is_closing: bool,
    is_closed: bool,
}

impl Tunnel {
    /// Whether [`write`](Self::write) may be called.
    pub fn has_room(&self) -> bool {
        self.unconfirmed.len() < WINDOW_BYTES
    }

    /// Adds to the stream.
    pub fn write(&mut self, bytes: &[u8]) {
        self.unconfirmed.extend(bytes);
    }

    /// Ends the stream after the bytes so far.
    pub fn close(&mut self) {
        (self.is_closing, self.has_news) = (true, true);
    }

    /// What has come of the other end's stream, and is not yet [delivered](Self::deliver).
    pub fn arrived(&self) -> &[u8] {
        &self.undelivered
    }

    /// Says that this many bytes have been passed on, which lets the other end send more.
    pub fn deliver(&mut self, count: usize) {
        self.undelivered.drain(..count);
        (self.delivered, self.has_news) = (self.delivered + count as u64, true);
    }

    /// Whether the other end's stream has ended.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Has a packet sent even if there is no data, to show that this end lives.
    pub fn beat(&mut self) {
        self.has_news = true;
    }

    /// Has both ends send again what is unconfirmed.
    pub fn reconnected(&mut self) {
        self.partial.clear();
        self.rewind(self.reconnects + 1);
    }

    fn rewind(&mut self, reconnects: u64) {
        (self.reconnects, self.transmitted, self.has_news) = (reconnects, 0, true);
    }

    /// The next packet for the link, if there is anything to say.
    pub fn transmit(&mut self) -> Option<Vec<u8>> {
        let end = self.unconfirmed.len().min(WINDOW_BYTES).min(self.transmitted + PACKET_BYTES);
        if !std::mem::take(&mut self.has_news) && end == self.transmitted {
            return None;
        }
        let mut plain = Packet {
            confirmed: self.delivered,
            reconnects: self.reconnects,
            offset: self.confirmed + self.transmitted as u64,
            data: self.unconfirmed[self.transmitted..end].into(),
            is_closed: self.is_closing && self.unconfirmed.is_empty(),
        }
        .encode_to_vec();
        self.transmitted = end;
        plain.extend_from_slice(&Sha256::digest(&plain)[..CHECKSUM_BYTES]);
        let mut escaped = vec![END];
        for piece in plain.split_inclusive(|byte| [END, ESCAPE].contains(byte)) {
            match piece {
                [start @ .., last @ (END | ESCAPE)] => {
                    escaped.extend([start, &[ESCAPE, last ^ ESCAPED]].concat())
                }
                _ => escaped.extend(piece),
            }
        }
        escaped.push(END);
        Some(escaped)
    }

    /// Takes bytes from the link, and returns whether they completed a packet.
    pub fn receive(&mut self, bytes: &[u8]) -> bool {
        let mut has_packet = false;
        for piece in bytes.split_inclusive(|byte| *byte == END) {
            self.partial.extend(piece);
            if self.partial.pop_if(|byte| *byte == END).is_some() {
                let packet = parse(&std::mem::take(&mut self.partial));
                has_packet |= packet.map(|packet| self.accept(packet)).is_some();
            } else if self.partial.len() > 3 * PACKET_BYTES {
                self.partial.clear();
            }
        }
        has_packet
    }

    fn accept(&mut self, Packet { confirmed, reconnects, offset, data, is_closed }: Packet) {
        let newly = confirmed.saturating_sub(self.confirmed).min(self.unconfirmed.len() as u64);
        self.unconfirmed.drain(..newly as usize);
        self.confirmed += newly;
        self.transmitted = self.transmitted.saturating_sub(newly as usize);
        self.has_news |= self.is_closing && newly > 0;
        if reconnects > self.reconnects {
            self.rewind(reconnects.min(u32::MAX.into()));
        }
        // What follows a gap is dropped, and comes again once the reconnect is known.
        let received = self.delivered + self.undelivered.len() as u64;
        let new = received.checked_sub(offset).and_then(|known| data.get(known as usize..));
        if let Some(new) = new.filter(|new| self.undelivered.len() + new.len() <= WINDOW_BYTES) {
            self.undelivered.extend(new);
        }
        self.is_closed |= is_closed;
    }
}

/// `None` for noise, or for a packet that was cut.
fn parse(escaped: &[u8]) -> Option<Packet> {
    let mut pieces = escaped.split(|byte| *byte == ESCAPE);
    let mut plain = pieces.next()?.to_vec();
    for piece in pieces {
        let (first, rest) = piece.split_first()?;
        plain.push(first ^ ESCAPED);
        plain.extend(rest);
    }
    let (body, checksum) = plain.split_last_chunk::<CHECKSUM_BYTES>()?;
    Sha256::digest(body).starts_with(checksum).then(|| Packet::decode(body).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_once_through_noise_and_cuts_and_the_window_holds() {
        let stream = Vec::from_iter((0..=250).cycle().take(3 * WINDOW_BYTES));
        let (mut near, mut far, mut got) = (Tunnel::default(), Tunnel::default(), Vec::<u8>::new());
        far.write(&stream);
        far.close();
        assert!(!near.receive(b"Welcome\xc0 \xdb$ \xc0"));
        for round in 0.. {
            let mut link = Vec::from_iter(std::iter::from_fn(|| far.transmit()).flatten());
            assert!(link.len() < WINDOW_BYTES + WINDOW_BYTES / 50 && round < 20);
            if round % 2 == 0 {
                near.receive(&link[..link.len() / 3]);
                near.reconnected();
                link.drain(..link.len() / 2);
            }
            link.chunks(4000).for_each(|bytes| _ = near.receive(bytes));
            got.extend(near.arrived());
            near.deliver(near.arrived().len());
            if near.is_closed() {
                break;
            }
            assert!(far.receive(&near.transmit().unwrap()));
        }
        assert!(got == stream);
    }
}
