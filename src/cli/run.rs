//! `doorman run`.

use super::Options;
use crate::app::{self, App};
use crate::plan::Problem;

pub fn run(options: Options) -> Result<(), Problem> {
    super::start_log(tracing::Level::INFO)?;
    let plan = options.load()?;
    app::block_on(async { App::start(plan, options.threads())?.run().await })
}
