//! `--lr-schedule`: how the clients' learning rate falls from round to round.

use std::f64::consts::PI;
use std::str::FromStr;

use anyhow::{Result, bail};

use super::ranges::share;

/// PyTorch's schedulers, stepped once after each round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Schedule {
    Constant,
    /// `CosineAnnealingLR`, over this many rounds or else those of the run.
    Cosine(Option<usize>),
    /// `StepLR`, and with a step in every round `ExponentialLR`.
    Step {
        every: usize,
        factor: f64,
    },
}

impl FromStr for Schedule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rounds = |text: &str| text.trim().parse().ok().filter(|&rounds: &usize| rounds > 0);
        let step = |every, factor: &str| {
            Some(Self::Step { every: rounds(every)?, factor: share(factor.trim()).ok()? })
        };
        let text = text.to_lowercase();
        let schedule = match text.split_once(':') {
            None if text == "constant" => Some(Self::Constant),
            None if text == "cosine" => Some(Self::Cosine(None)),
            Some(("cosine", span)) => rounds(span).map(|span| Self::Cosine(Some(span))),
            Some(("exponential", factor)) => step("1", factor),
            Some(("step", both)) => both.split_once(',').and_then(|(a, b)| step(a, b)),
            _ => None,
        };
        schedule.ok_or(
            "write constant, cosine, cosine:ROUNDS, exponential:FACTOR or step:ROUNDS,FACTOR, with \
             a factor above 0 and up to 1",
        )
    }
}

impl Schedule {
    pub fn check(self, rounds: usize) -> Result<()> {
        if let Self::Cosine(Some(span)) = self
            && span < rounds
        {
            bail!(
                "--lr-schedule cosine:{span} is down to 0 after round {span}, but --rounds is {rounds}"
            );
        }
        Ok(())
    }

    /// What `--lr` is multiplied by in `round`, which counts from 1 to `rounds`.
    pub fn factor(self, round: usize, rounds: usize) -> f64 {
        let done = round - 1;
        match self {
            Self::Constant => 1.0,
            Self::Cosine(span) => {
                (1.0 + (PI * done as f64 / span.unwrap_or(rounds) as f64).cos()) / 2.0
            }
            Self::Step { every, factor } => factor.powf((done / every) as f64),
        }
    }

    /// A cosine's span is spelled out, so that a resume with more rounds cannot bend it unnoticed.
    pub fn setting(self, rounds: usize) -> String {
        match self {
            Self::Constant => "constant".to_owned(),
            Self::Cosine(span) => format!("cosine:{}", span.unwrap_or(rounds)),
            Self::Step { every: 1, factor } => format!("exponential:{factor}"),
            Self::Step { every, factor } => format!("step:{every},{factor}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_schedule_starts_at_the_full_rate_and_follows_its_formula() {
        for (text, factors) in [
            ("constant", [1.0, 1.0, 1.0]),
            ("cosine", [1.0, 0.75, 0.25]),
            ("Cosine:4", [1.0, 0.853_553_39, 0.5]),
            ("exponential:0.5", [1.0, 0.5, 0.25]),
            ("step:2,0.1", [1.0, 1.0, 0.1]),
        ] {
            let schedule: Schedule = text.parse().unwrap();
            for (round, factor) in (1..).zip(factors) {
                assert!((schedule.factor(round, 3) - factor).abs() < 1e-8, "{text}, {round}");
            }
        }
        for text in ["", "cosine:0", "exponential", "exponential:2", "step:0,0.5", "step:3"] {
            assert!(text.parse::<Schedule>().is_err(), "{text}");
        }
    }
}
