//! Hosts that are far apart, joined by `benches/delay.py`, and sites behind NAT made of them.

use std::net::Ipv4Addr;

use crate::support::{Cmd, DEADLINE, Host, Hosts, Running, SECRET, noderun};

/// Hosts with the names and addresses of [`Hosts`], which lose 1 % of what they send.
pub struct Far {
    _line: Running,
    pub hosts: Vec<Host>,
}

impl Far {
    pub fn up(count: u8, round_trip_ms: u32) -> Self {
        let host = |i| Host::isolated(&format!("host{i}"), Ipv4Addr::new(10, 77, 0, i + 1));
        let hosts: Vec<_> = (0..count).map(host).collect();
        let line = Cmd::new(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/delay.py"))
            .args(["--loss-percent", "1", "--round-trip-ms", &round_trip_ms.to_string()])
            .args(hosts.iter().map(|host| &host.namespace))
            .spawn();
        line.await_stdout("ready");
        Self { _line: line, hosts }
    }
}

/// `noderun` on `host`, in the job that meets at the first host.
pub fn member(host: &Host, args: &str) -> Cmd {
    noderun(&format!("--rendezvous {} {args}", Hosts::RENDEZVOUS))
        .env("NODERUN_SECRET", SECRET)
        .deadline(3 * DEADLINE)
        .on(host)
}

/// One public host, whose firewall lets in one UDP port and ICMP, and silos that are each
/// behind a masquerading router, 40 ms from it.
pub struct Sites {
    internet: Far,
    pub silos: Vec<Host>,
}

impl Sites {
    /// A router forgets a mapping after this many seconds without a packet.
    pub const MAPPING_SECONDS: u64 = 2;

    pub fn up(count: u8) -> Self {
        let internet = Far::up(count + 1, 40);
        internet.hosts[0].nft(
            "table inet firewall {
               chain input {
                 type filter hook input priority 0; policy drop
                 iif lo accept
                 udp dport 29400 accept
                 meta l4proto icmp accept
               }
             }",
        );
        let silos = internet.hosts[1..].iter().enumerate().map(|(index, router)| {
            // As in life, two sites use the same private address.
            let network = index as u8 / 2;
            let silo = Host::isolated(&format!("silo{index}"), Ipv4Addr::new(192, 168, network, 2));
            router.nft(
                "table ip nat {
                   chain out { type nat hook postrouting priority 100; oif eth0 masquerade random; }
                 }",
            );
            // These settings belong to the router's own namespace.
            router.sh(&format!(
                "ip link add lan type veth peer name eth0 netns {}
                 ip addr add 192.168.{network}.1/24 dev lan && ip link set lan up
                 ip route add default dev eth0
                 cd /proc/sys/net && echo 1 >ipv4/ip_forward
                 echo {} | tee netfilter/nf_conntrack_udp_timeout*",
                silo.namespace,
                Self::MAPPING_SECONDS
            ));
            silo.sh(&format!(
                "ip addr add {}/24 dev eth0 && ip link set eth0 up
                 ip route add default via 192.168.{network}.1",
                silo.address
            ));
            silo
        });
        Self { silos: silos.collect(), internet }
    }

    pub fn hub(&self) -> &Host {
        &self.internet.hosts[0]
    }

    pub fn routers(&self) -> &[Host] {
        &self.internet.hosts[1..]
    }

    /// A launcher on each silo.
    pub fn launchers(&self, args: &str) -> impl Iterator<Item = Cmd> {
        let count = self.silos.len();
        self.silos.iter().enumerate().map(move |(index, silo)| {
            member(silo, &format!("--scheduler --nnodes {count} --node-rank {index} {args}"))
        })
    }

    /// The routers' mappings, each as the hub addresses it.
    pub fn mappings(&self) -> Vec<String> {
        let list = |router: &Host| router.sh("conntrack -L -p udp --src-nat --dport 29400");
        let all: String = self.routers().iter().map(list).collect();
        let replies = all.lines().filter_map(|line| line.rsplit_once(" dst="));
        replies.map(|(_, reply)| reply.split(' ').take(3).collect()).collect()
    }

    /// Makes every router forget its mappings, so that each flow gets a new source port.
    pub fn forget_mappings(&self) {
        for router in self.routers().iter() {
            router.sh("conntrack -F");
        }
    }

    /// Lets no packet through any router until the result is dropped.
    #[must_use]
    pub fn blackout(&self) -> impl Drop {
        struct Blackout<'a>(&'a [Host]);
        impl Drop for Blackout<'_> {
            fn drop(&mut self) {
                for router in self.0.iter() {
                    router.nft("delete table ip blackout");
                }
            }
        }
        let rules = "table ip blackout {
                       chain arrivals { type filter hook prerouting priority raw; policy drop; }
                     }";
        for router in self.routers().iter() {
            router.nft(rules);
        }
        Blackout(self.routers())
    }
}
