//! A rank's place among those on its host, whoever started it.

use noderun_actors::topology::Variables;

/// Each launcher's variables for the local rank and their number. Those that get started by others
/// come first, since a rank also inherits the outer launcher's.
const LAUNCHERS: [(&str, Option<&str>); 6] = [
    ("PADDLE_LOCAL_RANK", Some("PADDLE_LOCAL_SIZE")),
    ("LOCAL_RANK", Some("LOCAL_WORLD_SIZE")),
    ("BYTEPS_LOCAL_RANK", Some("BYTEPS_LOCAL_SIZE")),
    ("OMPI_COMM_WORLD_LOCAL_RANK", Some("OMPI_COMM_WORLD_LOCAL_SIZE")),
    ("MPI_LOCALRANKID", Some("MPI_LOCALNRANKS")),
    ("SLURM_LOCALID", None),
];

/// The most ranks on one host that are planned for.
const MAX_LOCAL_RANKS: usize = 8192;

#[derive(Debug, Default, PartialEq)]
pub struct LocalRank {
    pub rank: usize,
    /// How many ranks the host has, if the launcher says.
    pub size: Option<usize>,
}

impl LocalRank {
    /// A process that no launcher started is rank 0.
    pub fn read(variables: &Variables) -> Result<Self, String> {
        let number = |name: &str| {
            let parse = |text: &str| {
                // Frameworks write -1 for a run that is not distributed.
                let number = text.parse::<i32>().ok().map(|number| number.max(0) as usize);
                number.filter(|number| *number <= MAX_LOCAL_RANKS).ok_or_else(|| {
                    format!("{name} is {text:?}; it must be a number up to {MAX_LOCAL_RANKS}")
                })
            };
            variables.filled(name).map(parse).transpose()
        };
        for (rank_name, size_name) in LAUNCHERS {
            let Some(rank) = number(rank_name)? else { continue };
            let size = size_name.map(number).transpose()?.flatten();
            return match size_name.zip(size) {
                Some((size_name, size)) if rank >= size => {
                    Err(format!("{rank_name} is {rank}; it must be below {size_name}, {size}"))
                }
                _ => Ok(Self { rank, size }),
            };
        }
        Ok(Self::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Result<(usize, Option<usize>), String> {
        LocalRank::read(&pairs.iter().copied().collect()).map(|local| (local.rank, local.size))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let nested = [("SLURM_LOCALID", "0"), ("LOCAL_RANK", "2"), ("LOCAL_WORLD_SIZE", "4")];
        assert_eq!(read(&nested), Ok((2, Some(4))));
        assert_eq!(read(&[("PADDLE_LOCAL_RANK", "-3")]), Ok((0, None)));
        assert_eq!(read(&[]), Ok((0, None)));
    }

    #[test]
    fn bad_values_are_named() {
        for (rank, size) in
            [("x", "2"), ("2", "2"), ("0", "0"), ("0", "99999999999"), ("0", "9000")]
        {
            let error = read(&[("LOCAL_RANK", rank), ("LOCAL_WORLD_SIZE", size)]).unwrap_err();
            assert!(error.starts_with("LOCAL_"), "{error}");
        }
    }
}
