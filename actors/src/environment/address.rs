//! Rendezvous addresses as people write them.

use std::fmt;
use std::net::Ipv6Addr;

/// A host, by name or address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Address {
    /// Without brackets, also for IPv6.
    pub host: String,
    /// 0 stands for any free port.
    pub port: u16,
}

impl Address {
    /// The port of an address that gives none. torchrun's rendezvous uses the same.
    pub const DEFAULT_PORT: u16 = 29400;

    /// Pairs a host, which may be in brackets, with a port.
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.trim_start_matches('[').trim_end_matches(']').into(), port }
    }

    /// Reads `HOST[:PORT]`, with an IPv6 address in brackets.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let bad = |why: &str| {
            format!("{text:?} {why}; write HOST:PORT, as node0:29400 or [fd00::1]:29400")
        };
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => {
                (host, port.parse().map_err(|_| bad("has no port from 0 to 65535"))?)
            }
            _ => (text, Self::DEFAULT_PORT),
        };
        let is_valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(literal) => {
                literal.split('%').next().is_some_and(|a| a.parse::<Ipv6Addr>().is_ok())
            }
            None => is_host_name(host),
        };
        is_valid.then(|| Self::new(host, port)).ok_or_else(|| bad("has no valid host"))
    }

    /// Reads a comma-separated list.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        text.split(',').map(Self::parse).collect()
    }
}

/// Whether `text` could be a host's name or IPv4 address.
pub fn is_host_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=253).contains(&text.len()) && !text.starts_with(['-', '.']) && text.chars().all(is_allowed)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_and_both_families_are_read() {
        let list = Address::parse_list("a.b:1, 10.0.0.1,[fd00::1]:3,[::1]").unwrap();
        let shown: Vec<_> = list.iter().map(Address::to_string).collect();
        assert_eq!(shown, ["a.b:1", "10.0.0.1:29400", "[fd00::1]:3", "[::1]:29400"]);
        for bad in ["", ":1", "a:", "a:65536", "fd00::1", "[a]:1", "a b:1", "tcp://a:1", "a:1,"] {
            assert!(Address::parse_list(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_accepted_reads_back(text in r"(\[|\]|::1|:|%|a|é|80|\.){0,6}") {
            if let Ok(address) = Address::parse(&text) {
                prop_assert_eq!(Address::parse(&address.to_string()), Ok(address));
            }
        }
    }
}
