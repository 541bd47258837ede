//! `doorman run`.

use super::Options;
use crate::app::{self, App, Setup};
use crate::plan::Problem;

pub fn run(options: Options) -> Result<(), Problem> {
    super::start_log(tracing::Level::INFO)?;
    let setup = Setup {
        threads: options.threads(),
        state_dir: options.state_dir(),
        origin: Box::new(options),
    };
    app::block_on(async { App::start(setup)?.run().await })
}
