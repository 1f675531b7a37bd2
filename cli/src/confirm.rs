//! Asking before events are given up.

use std::io::{self, IsTerminal};

use anyhow::ensure;

#[derive(clap::Args)]
pub struct Consent {
    /// Give up events without asking
    #[arg(long)]
    yes: bool,
}

impl Consent {
    /// Fails unless the user agrees to `consequence`.
    pub fn require(&self, consequence: &str) -> anyhow::Result<()> {
        if self.yes {
            return Ok(());
        }
        ensure!(io::stdin().is_terminal(), "this {consequence}; add --yes to go ahead");
        eprint!("This {consequence}. Go ahead? [y/N] ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was changed");
        Ok(())
    }
}
