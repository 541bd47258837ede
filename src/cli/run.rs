//! `doorman run`.

use super::Options;
use crate::app::{self, App, Conduct, Setup};
use crate::plan::Problem;
use crate::telemetry::log::Style;

pub fn run(options: Options) -> Result<(), Problem> {
    super::start_log(Style::Doorman)?;
    let setup = Setup {
        threads: options.threads(),
        state_dir: options.state_dir(),
        conduct: Conduct::default(),
        origin: Box::new(options),
    };
    app::block_on(async { App::start(setup).await?.run().await })
}
