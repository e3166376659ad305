//! Sets up a sandbox's network, which has no device but its loopback.
//!
//! Every address is routed to that, and nftables turns each TCP connection to another machine into
//! one to a listener here. The watcher, outside, gets the listener and dials for the sandbox.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use super::netlink::{Message, attribute, nested, request, socket};
use crate::control::Blueprint;
use crate::error::Context;

/// The sandbox's own address. Resolvers skip IPv4 on a machine that has only 127.0.0.1.
const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// Where connections are turned to. No service has this port.
const RELAY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 255, 255, 254), 4);
const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 53);
const LOOPBACK_INDEX: [u8; 4] = 1_u32.to_ne_bytes();
const INET: u8 = libc::AF_INET as u8;

/// What a watcher gets of a sandbox's network.
pub(crate) struct Sockets {
    pub(crate) resolver: UdpSocket,
    routing: OwnedFd,
    /// Closing it right after a change would wait for the kernel's next grace period.
    _nftables: Option<OwnedFd>,
    /// The relay's, and then those of the host's ports.
    pub(crate) listeners: Vec<TcpListener>,
}

impl Sockets {
    /// The inverse of [`set_up`].
    pub(crate) fn from_descriptors(descriptors: Vec<OwnedFd>) -> Option<Self> {
        let mut descriptors = descriptors.into_iter();
        let (resolver, routing) = (descriptors.next()?.into(), descriptors.next()?);
        let _nftables = descriptors.next();
        Some(Self {
            resolver,
            routing,
            _nftables,
            listeners: descriptors.map(Into::into).collect(),
        })
    }

    /// Without its route, a sandbox is told at once that the network is unreachable.
    pub(crate) fn set_online(&self, is_online: bool) -> io::Result<()> {
        let kind = if is_online { libc::RTM_NEWROUTE } else { libc::RTM_DELROUTE };
        match request(&self.routing, &[route_to_loopback(kind)]) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EEXIST | libc::ESRCH)) => {
                Ok(())
            }
            changed => changed,
        }
    }
}

pub(super) fn set_up(blueprint: &Blueprint) -> io::Result<Vec<OwnedFd>> {
    let (routing, up) = (socket(None)?, (libc::IFF_UP as u32).to_ne_bytes());
    let link = Message {
        kind: libc::RTM_NEWLINK,
        flags: 0,
        body: [[0; 4], LOOPBACK_INDEX, up, up].concat(),
    };
    request(&routing, &[link, own_address()])?;
    // So that a server can have port 80, as in Docker.
    _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");

    let mut sockets = vec![UdpSocket::bind(RESOLVER)?.into(), routing];
    if blueprint.has_egress {
        let nftables = socket(Some(rustix::net::netlink::NETFILTER)).context("use nftables")?;
        request(sockets.push_mut(nftables), &redirects()).context("use nftables")?;
        let host_ports =
            blueprint.host_ports.iter().map(|it| SocketAddrV4::new(Ipv4Addr::LOCALHOST, *it));
        for address in [RELAY].into_iter().chain(host_ports) {
            sockets.push(TcpListener::bind(address)?.into());
        }
    }
    Ok(sockets)
}

/// `ip address add OWN/32 dev lo`
fn own_address() -> Message {
    let header = [[INET, 32, 0, libc::RT_SCOPE_UNIVERSE], LOOPBACK_INDEX].concat();
    let body = [header, attribute(libc::IFA_LOCAL, OWN.octets())].concat();
    Message { kind: libc::RTM_NEWADDR, flags: libc::NLM_F_CREATE, body }
}

/// `ip route add local default dev lo src OWN table main`, or `delete`.
fn route_to_loopback(kind: u16) -> Message {
    let route = [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
    let header = [[INET, 0, 0, 0], route, [0; 4]].concat();
    let attributes =
        [attribute(libc::RTA_OIF, LOOPBACK_INDEX), attribute(libc::RTA_PREFSRC, OWN.octets())];
    let flags = if kind == libc::RTM_NEWROUTE { libc::NLM_F_CREATE } else { 0 };
    Message { kind, flags, body: [header, attributes.concat()].concat() }
}

/// ```text
/// table ip leasehold { chain out { type nat hook output priority -100;
///     ip daddr != 127.0.0.0/8 ip daddr != OWN ip protocol tcp dnat to RELAY
///     ip daddr != 127.0.0.0/8 ip daddr != OWN udp dport 53 dnat to RESOLVER } }
/// ```
///
/// The numbers of attributes are those of `linux/netfilter/nf_tables.h`, which libc lacks.
fn redirects() -> [Message; 6] {
    use libc::{NFT_CMP_EQ, NFT_CMP_NEQ, NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER};
    const TABLE: &str = "leasehold\0";
    const CHAIN: &str = "out\0";

    let number = |kind, value: libc::c_int| attribute(kind, value.to_be_bytes());
    let data = |kind, bytes: &[u8]| nested(kind, &[attribute(1, bytes)]);
    let expression = |name: &str, fields: &[Vec<u8>]| {
        nested(1, &[attribute(1, format!("{name}\0")), nested(2, fields)])
    };
    let compare = |header, offset, operator, bytes: &[u8]| {
        let load =
            [number(1, 1), number(2, header), number(3, offset), number(4, bytes.len() as _)];
        let test = [number(1, 1), number(2, operator), data(3, bytes)];
        [expression("payload", &load), expression("cmp", &test)].concat()
    };
    let command = |kind: libc::c_int, attributes: &[Vec<u8>]| Message {
        kind: (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16,
        flags: libc::NLM_F_CREATE | libc::NLM_F_APPEND,
        body: [vec![INET, 0, 0, 0], attributes.concat()].concat(),
    };
    let redirect = |protocol: libc::c_int, condition: Vec<u8>, to: SocketAddrV4| {
        let nat =
            [number(1, libc::NFT_NAT_DNAT), number(2, libc::AF_INET), number(3, 1), number(5, 2)];
        let expressions = [
            compare(NFT_PAYLOAD_NETWORK_HEADER, 16, NFT_CMP_NEQ, &[127]),
            compare(NFT_PAYLOAD_NETWORK_HEADER, 16, NFT_CMP_NEQ, &OWN.octets()),
            compare(NFT_PAYLOAD_NETWORK_HEADER, 9, NFT_CMP_EQ, &[protocol as u8]),
            condition,
            expression("immediate", &[number(1, 1), data(2, &to.ip().octets())]),
            expression("immediate", &[number(1, 2), data(2, &to.port().to_be_bytes())]),
            expression("nat", &nat),
        ];
        command(
            libc::NFT_MSG_NEWRULE,
            &[attribute(1, TABLE), attribute(2, CHAIN), nested(4, &expressions)],
        )
    };
    let batch = |kind: libc::c_int| Message {
        kind: kind as u16,
        flags: 0,
        body: vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8],
    };
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);
    let is_lookup =
        compare(NFT_PAYLOAD_TRANSPORT_HEADER, 2, NFT_CMP_EQ, &RESOLVER.port().to_be_bytes());
    [
        batch(libc::NFNL_MSG_BATCH_BEGIN),
        command(libc::NFT_MSG_NEWTABLE, &[attribute(1, TABLE)]),
        command(
            libc::NFT_MSG_NEWCHAIN,
            &[attribute(1, TABLE), attribute(3, CHAIN), hook, attribute(7, "nat\0")],
        ),
        redirect(libc::IPPROTO_TCP, Vec::new(), RELAY),
        redirect(libc::IPPROTO_UDP, is_lookup, RESOLVER),
        batch(libc::NFNL_MSG_BATCH_END),
    ]
}
