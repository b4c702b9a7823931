//! `--class-weights`: what each class's samples count for in training.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};

use super::ranges::positive;

/// A refusal names this many of the classes that there are.
const MOST_NAMED: usize = 20;

/// As scikit-learn's `class_weight`.
#[derive(Clone, Debug, PartialEq)]
pub enum ClassWeights {
    Equal,
    /// Every class counts the same in total, and the mean weight of a sample is 1.
    Balanced,
    /// By the class's name. The others have a weight of 1.
    Listed(BTreeMap<String, f64>),
}

impl FromStr for ClassWeights {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "none" => return Ok(Self::Equal),
            "balanced" => return Ok(Self::Balanced),
            _ => {}
        }
        let mut weights = BTreeMap::new();
        for entry in text.split(',') {
            let (class, weight) = entry
                .rsplit_once('=')
                .ok_or("write none, balanced, or a list such as yes=5,no=1")?;
            if weights.insert(class.trim().to_owned(), positive(weight.trim())?).is_some() {
                return Err("name each class once");
            }
        }
        Ok(Self::Listed(weights))
    }
}

impl fmt::Display for ClassWeights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Equal => formatter.write_str("none"),
            Self::Balanced => formatter.write_str("balanced"),
            Self::Listed(weights) => {
                let entries = weights.iter().map(|(class, weight)| format!("{class}={weight}"));
                formatter.write_str(&Vec::from_iter(entries).join(","))
            }
        }
    }
}

impl ClassWeights {
    /// The weight of each of `classes`, given the `labels` of the training samples.
    pub fn of(&self, classes: &[String], labels: impl Iterator<Item = u32>) -> Result<Vec<f32>> {
        let mut weights = vec![1.0; classes.len()];
        match self {
            Self::Equal => {}
            Self::Balanced => {
                let mut counts = vec![0_usize; classes.len()];
                for label in labels {
                    counts[label as usize] += 1;
                }
                let present = counts.iter().filter(|&&count| count > 0).count();
                let even_share = counts.iter().sum::<usize>() as f64 / present as f64;
                for (weight, count) in weights.iter_mut().zip(counts).filter(|(_, n)| *n > 0) {
                    *weight = (even_share / count as f64) as f32;
                }
            }
            Self::Listed(listed) => {
                for (name, &weight) in listed {
                    let Some(class) = classes.iter().position(|class| class == name) else {
                        let some = &classes[..classes.len().min(MOST_NAMED)];
                        bail!(
                            "--class-weights names {name:?}, which is no class; name some of {some:?}"
                        );
                    };
                    weights[class] = weight as f32;
                }
            }
        }
        Ok(weights)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_balance_the_classes_that_are_there_or_follow_their_list() {
        let classes = ["<=50K", ">50K", "unseen"].map(String::from);
        let weights = |text: &str| {
            text.parse::<ClassWeights>().unwrap().of(&classes, [0, 0, 0, 0, 1].into_iter())
        };
        assert_eq!(weights("none").unwrap(), [1.0; 3]);
        assert_eq!(weights("Balanced").unwrap(), [0.625, 2.5, 1.0]);
        assert_eq!(weights(">50K=3, <=50K=0.5").unwrap(), [0.5, 3.0, 1.0]);
        assert!(weights("rich=3").unwrap_err().to_string().contains("\">50K\""));
        for text in ["", "3", "a=0", "a=nan", "a=1,a=2"] {
            assert!(text.parse::<ClassWeights>().is_err(), "{text}");
        }
    }
}
