//! Results as JUnit XML.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quick_junit::{Report, TestCase, TestCaseStatus, TestSuite};

use crate::outputs;
use crate::process::Finished;

const NAME: &str = "simrun";

pub struct Junit {
    path: PathBuf,
    suite: TestSuite,
}

impl Junit {
    /// A path that cannot be written shows now, not after an hour of tests.
    pub fn new(path: &Path, inputs: &[&Path]) -> Result<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all).with_context(|| cannot_write(path))?;
        ensure!(!path.is_dir(), "{}: it is a folder", cannot_write(path));
        outputs::check(&[(outputs::JUNIT, path.into())], inputs)?;
        Ok(Self { path: path.to_owned(), suite: TestSuite::new(NAME) })
    }

    /// `output` is that of the last program that ran for the case. `remark` becomes a property.
    pub fn add(
        &mut self,
        name: &str,
        status: TestCaseStatus,
        time: Duration,
        output: Option<&Finished>,
        remark: Option<&str>,
    ) {
        let mut case = TestCase::new(name, status);
        case.set_classname(name.rsplit_once('/').map_or(".", |(folder, _)| folder)).set_time(time);
        if let Some(Finished { stdout, stderr, .. }) = output {
            case.set_system_out(stdout.text()).set_system_err(stderr.text());
        }
        case.add_properties(remark.map(|remark| ("remark", remark)));
        self.suite.add_test_case(case);
    }

    pub fn write(mut self, time: Duration) -> Result<()> {
        self.suite.set_time(time);
        let mut report = Report::new(NAME);
        report.set_time(time).add_test_suite(self.suite);
        fs::write(&self.path, report.to_string()?).with_context(|| cannot_write(&self.path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
