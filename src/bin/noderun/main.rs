//! The `noderun` program.

mod bench;
mod compare;
mod fedavg;
mod iobench;
mod launch;
mod output;
mod profile;
mod serve;
mod status;
mod topology;

use clap::Parser;

#[derive(Parser)]
enum Command {
    Fedavg(fedavg::Args),
    Bench(bench::Args),
    Iobench(iobench::Args),
    Topology(topology::Args),
    Profile(profile::Args),
    Compare(compare::Args),
    Status(status::Args),
    Serve(serve::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Fedavg(args) => fedavg::check(&args).and_then(|()| fedavg::run(&args)),
        Command::Bench(args) => bench::check(&args).and_then(|()| bench::run(&args)),
        Command::Iobench(args) => iobench::check(&args).and_then(|()| iobench::run(&args)),
        Command::Topology(args) => topology::check(&args).and_then(|()| topology::run(&args)),
        Command::Profile(args) => profile::run(&args),
        Command::Compare(args) => compare::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Serve(args) => serve::run(&args),
    }
}
