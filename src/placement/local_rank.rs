//! A rank's place among those on its host, whoever started it.

use noderun_actors::MAX_WORLD_SIZE;
use noderun_actors::environment::{BadEnvironment, Outer, Variables};
use noderun_actors::topology::has_own_devices;

/// The variables of the launchers that `srun` and `mpirun` may start in their turn.
const INNER_LAUNCHERS: [(&str, &str); 3] = [
    ("PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE"),
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE"),
];

pub struct LocalRank {
    pub rank: usize,
    /// How many ranks the host has, if the launcher says.
    pub size: Option<usize>,
}

impl LocalRank {
    /// A process that no launcher started is rank 0.
    pub fn read(variables: &Variables) -> Result<Self, String> {
        let local = Self::unchecked(variables).map_err(|cause| cause.to_string())?;
        match (local.rank, local.size.unwrap_or(MAX_WORLD_SIZE)) {
            (_, size) if size > MAX_WORLD_SIZE => {
                Err(format!("{size} local ranks pass the limit of {MAX_WORLD_SIZE}"))
            }
            (rank, size) if rank >= size => {
                Err(format!("the launcher's local rank, {rank}, must be below {size}"))
            }
            _ => Ok(local),
        }
    }

    fn unchecked(variables: &Variables) -> Result<Self, BadEnvironment> {
        for (rank, size) in INNER_LAUNCHERS {
            if let Some(rank) = variables.number::<isize>(rank)? {
                // Frameworks write -1 for a run that is not distributed.
                return Ok(Self { rank: rank.max(0) as usize, size: variables.number(size)? });
            }
        }
        Ok(match Outer::detect(variables)? {
            Some(outer) if has_own_devices(&outer, 1, variables) => Self { rank: 0, size: None },
            Some(Outer { local_rank: Some(rank), local_size: size, .. }) => Self { rank, size },
            _ => Self { rank: 0, size: None },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<(usize, Option<usize>), String> {
        let variables = line.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        LocalRank::read(&variables).map(|local| (local.rank, local.size))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let srun =
            "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=1 SLURM_STEP_NODELIST=a";
        assert_eq!(read(srun), Ok((1, Some(2))));
        assert_eq!(read(&format!("{srun} LOCAL_RANK=2 LOCAL_WORLD_SIZE=4")), Ok((2, Some(4))));
        assert_eq!(read(&format!("{srun} CUDA_VISIBLE_DEVICES=1")), Ok((0, None)));
        assert_eq!(read("PADDLE_LOCAL_RANK=-3"), Ok((0, None)));
        assert_eq!(read(""), Ok((0, None)));
    }

    #[test]
    fn bad_values_are_refused() {
        for (line, cause) in [
            ("LOCAL_RANK=x", "LOCAL_RANK"),
            ("LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "below 2"),
            ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=99999999999", "limit"),
        ] {
            assert!(read(line).unwrap_err().contains(cause), "{line}");
        }
    }
}
