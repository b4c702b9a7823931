//! `--hosts` and host files, in the spellings of Open MPI, MPICH and DeepSpeed.

use std::collections::HashMap;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use noderun_actors::environment::is_host_name;
use noderun_actors::files::{Fallback, decode_text};

const MAX_FILE_BYTES: u64 = 4 << 20;
const FORMS: &str = "write HOST, HOST:4 or HOST slots=4";

/// A host to start a launcher on.
#[derive(Clone, Debug, PartialEq)]
pub struct HostEntry {
    pub user: Option<String>,
    pub name: String,
    /// How many ranks it has room for, if the list says.
    pub slots: Option<usize>,
    /// Open MPI's `port=`: where its sshd listens.
    pub port: Option<u16>,
    /// MPICH's `ifhn=`: the name or address at which the other hosts reach it.
    pub advertise: Option<String>,
    /// MPICH's `binding=`, which names a policy of Hydra's.
    pub has_binding: bool,
}

/// Reads `A,B:4`.
pub fn parse_list(list: &str) -> Result<Vec<HostEntry>> {
    let parse = |entry| HostEntry::parse(entry).with_context(|| format!("--hosts entry {entry:?}"));
    merge(list.split(',').map(parse))
}

pub fn read_file(path: &Path) -> Result<Vec<HostEntry>> {
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than the limit of 4 MiB");
        parse_file(&bytes)
    };
    read().with_context(|| format!("host file {}", path.display()))
}

fn parse_file(bytes: &[u8]) -> Result<Vec<HostEntry>> {
    let text = decode_text(bytes.into(), Fallback::Utf16);
    // Files that were joined have byte order marks in the middle.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    let entries = text.split(['\n', '\r']).map(without_comment);
    merge(entries.zip(1..).filter(|(entry, _)| !entry.is_empty()).map(|(entry, number)| {
        HostEntry::parse(entry).with_context(|| format!("line {number}, {entry:.80?}"))
    }))
}

fn without_comment(line: &str) -> &str {
    let end = [line.find('#'), line.find("//")].into_iter().flatten().min();
    line[..end.unwrap_or(line.len())].trim()
}

/// Adds up the slots of a host that is named again: batch systems write a line per slot.
fn merge(entries: impl Iterator<Item = Result<HostEntry>>) -> Result<Vec<HostEntry>> {
    let (mut hosts, mut places) = (Vec::<HostEntry>::new(), HashMap::new());
    for entry in entries {
        let entry = entry?;
        // Containers on one machine differ only in their ports.
        let key = (entry.name.to_ascii_lowercase(), entry.port);
        let place = *places.entry(key).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(host) => {
                ensure!(host.user == entry.user, "{} is listed with two users", host.name);
                host.slots = Some(host.slots.unwrap_or(1) + entry.slots.unwrap_or(1));
            }
            None => hosts.push(entry),
        }
    }
    ensure!(!hosts.is_empty(), "it names no host; {FORMS}");
    Ok(hosts)
}

impl HostEntry {
    fn parse(entry: &str) -> Result<Self> {
        let spaced = entry.replace('=', " = ");
        let words: Vec<_> = spaced.split_whitespace().collect();
        let (first, mut rest) = words.split_first().context(format!("it is empty; {FORMS}"))?;
        let (mut user, place) = first.split_once('@').map_or((None, *first), |(u, p)| (Some(u), p));
        let (name, mut slots) = match place.rsplit_once(':') {
            Some((name, slots)) if address(place).is_none() => (name, Some(slot_count(slots)?)),
            _ => (place, None),
        };
        let (mut port, mut advertise, mut has_binding) = (None, None, false);
        while let [key, "=", value, others @ ..] = rest {
            match &key.to_ascii_lowercase().replace('-', "_")[..] {
                "slots" | "slot" | "cpu" | "count" => {
                    ensure!(slots.is_none(), "it gives the number of slots twice");
                    slots = Some(slot_count(value)?);
                }
                "user" | "username" | "user_name" => user = Some(value),
                "port" => {
                    let number = value.parse().ok().filter(|&number| number != 0);
                    port = Some(number.with_context(|| format!("{value:?} is no port"))?);
                }
                "ifhn" => advertise = Some(host_name(value)?),
                "binding" => has_binding = true,
                // A cap on oversubscription, and noderun never starts more ranks than slots.
                "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                    slot_count(value)?;
                }
                _ => bail!("noderun has no use for {key:?}; {FORMS}"),
            }
            rest = others;
        }
        let name = host_name(name)?;
        ensure!(rest.is_empty(), "{FORMS}, and start a comment with #");
        ensure!(user.is_none_or(is_host_name), "that is no user name");
        Ok(Self { user: user.map(str::to_owned), name, slots, port, advertise, has_binding })
    }

    /// What ssh is given.
    pub fn ssh_words(&self) -> Vec<String> {
        let port = self.port.iter().flat_map(|port| ["-p".into(), port.to_string()]);
        port.chain([self.destination()]).collect()
    }

    fn destination(&self) -> String {
        self.user.as_ref().map_or_else(|| self.name.clone(), |user| format!("{user}@{}", self.name))
    }
}

fn host_name(text: &str) -> Result<String> {
    ensure!(is_host_name(text) || address(text).is_some(), "that is no host name; {FORMS}");
    Ok(address(text).map_or_else(|| text.to_owned(), |address| address.to_string()))
}

fn address(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text).parse().ok()
}

fn slot_count(text: &str) -> Result<usize> {
    let count = text.parse::<u16>().ok().filter(|&count| count > 0);
    count
        .map(usize::from)
        .with_context(|| format!("{text:?} is no number of slots, from 1 to 65535"))
}

/// Spreads `world_size` ranks as evenly as the hosts' slots allow, and drops hosts that get none.
pub fn spread(hosts: &mut Vec<HostEntry>, world_size: usize) -> Result<()> {
    let room: Vec<_> = hosts.iter().map(|host| host.slots.unwrap_or(world_size)).collect();
    let total: usize = room.iter().sum();
    ensure!(
        world_size <= total,
        "--world-size is {world_size}, but the hosts have {total} slots; ask for fewer ranks or give more slots"
    );
    let turns = (0..).flat_map(|level| (0..room.len()).map(move |index| (level, index)));
    let mut shares = vec![0; room.len()];
    for (_, index) in turns.filter(|&(level, index)| level < room[index]).take(world_size) {
        shares[index] += 1;
    }
    for (host, share) in hosts.iter_mut().zip(shares) {
        host.slots = Some(share);
    }
    hosts.retain(|host| host.slots != Some(0));
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn brief(hosts: Vec<HostEntry>) -> String {
        let one = |host: &HostEntry| format!("{}/{}", host.destination(), host.slots.unwrap_or(0));
        hosts.iter().map(one).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn every_spelling_gives_the_same_hosts() {
        let utf16 = "\u{feff}a:2\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            "a slots=2 max_slots=4\nb\n",
            "# rack 1\n\n a:2 # fast\nb",
            "\u{feff}a\tSLOTS = 2\r\n\r\nb\r\n",
            "a\rb\rA\r",
            "// Open MPI\na cpu=2 slots-max=2 // fast\nb max_cpu=1",
            "a:2 binding=user:0,1 ifhn=a-ib\nb ifhn=10.0.0.2\n",
        ];
        for file in texts.map(Vec::from).into_iter().chain([utf16]) {
            assert_eq!(brief(parse_file(&file).unwrap()), "a/2 b/0", "{file:?}");
        }
        let list = parse_list("me@a:2,[fd00::1]:4,fd00::2,10.0.0.1").unwrap();
        assert_eq!(brief(list), "me@a/2 fd00::1/4 fd00::2/0 10.0.0.1/0");
    }

    #[test]
    fn each_port_of_a_machine_is_a_host() {
        let hosts = parse_file(b"a port=2222 slots=2\na port=2223 user-name=me\n").unwrap();
        let words: Vec<_> = hosts.iter().map(|host| host.ssh_words().join(" ")).collect();
        assert_eq!(words, ["-p 2222 a", "-p 2223 me@a"]);
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in [
            "host slots",
            "a slots=0",
            "a:x",
            "a:2 slots=2",
            "a,b",
            "a port=0",
            "a ifhn=-x",
            "a colour=red",
            "-oProxyCommand",
            "-l@a",
            "a;b",
        ] {
            let error = parse_file(format!("ok\n{line}\n").as_bytes()).unwrap_err();
            assert!(error.to_string().starts_with("line 2"), "{line}: {error:#}");
        }
        assert!(parse_file(b"# nothing\n").is_err());
    }

    #[test]
    fn ranks_are_spread_evenly_within_the_slots() {
        let spread = |list, world_size| {
            let mut hosts = parse_list(list).unwrap();
            spread(&mut hosts, world_size).map(|()| brief(hosts)).ok()
        };
        assert_eq!(spread("a,b,c", 5).unwrap(), "a/2 b/2 c/1");
        assert_eq!(spread("a:1,b:4,c", 7).unwrap(), "a/1 b/3 c/3");
        assert_eq!(spread("a,b,c", 2).unwrap(), "a/1 b/1");
        assert_eq!(spread("a:1,b:2", 4), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_file_causes_a_panic_or_passes_for_an_option(
            text in "(a|-|@|:|::1|\\[|\\]|=|slots|user|2| |\n|#|\0|é){0,12}"
        ) {
            let hosts = parse_file(text.as_bytes()).unwrap_or_default();
            prop_assert!(hosts.iter().all(|host| !host.destination().starts_with('-')));
        }
    }
}
