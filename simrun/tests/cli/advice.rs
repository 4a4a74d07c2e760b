//! What a finding says beyond its line: its advice, which is followed to the letter here, and its causes.

use std::fs;

use regex_lite::Regex;
use simrun_events::findings::Finding;

use crate::defects::{DEFECTS, field};
use crate::sandbox::{Ran, Sandbox};

/// The lines of a program after the preprocessor, each with its number if it is from the program's own file.
struct Lines(Vec<(Option<u32>, String)>);

impl Lines {
    fn of(preprocessed: &str, name: &str) -> Self {
        let (marker, mut next) = (Regex::new(r#"^# (\d+) "(.*)""#).unwrap(), None);
        let number = |line: &str| {
            let own = next.filter(|_| !marker.is_match(line));
            next = match marker.captures(line) {
                Some(found) => found[2].ends_with(name).then(|| found[1].parse().unwrap()),
                None => own.map(|it: u32| it + 1),
            };
            (own, line.into())
        };
        Self(preprocessed.lines().map(number).collect())
    }

    fn index(&self, line: u32) -> usize {
        self.0
            .iter()
            .rposition(|(number, text)| *number == Some(line) && !text.trim().is_empty())
            .unwrap()
    }

    fn at(&mut self, line: u32) -> &mut String {
        let index = self.index(line);
        &mut self.0[index].1
    }

    /// Puts a directive before a statement, which may be all of a loop's body.
    fn insert(&mut self, line: u32, directive: &str) {
        let index = self.index(line);
        let is_body =
            self.0[index - 1].1.trim_end().ends_with(')') && !self.0[index - 1].1.starts_with('#');
        let [open, close] = if is_body { ["{", "}"] } else { ["", ""] };
        self.0[index].1 = format!("{open}\n{directive}\n{}\n{close}", self.0[index].1);
    }

    /// Follows a finding's advice. Returns false if that is not a clause or a directive.
    fn follow(&mut self, finding: &Finding, n: &str) -> bool {
        let help = finding.help.clone().unwrap_or_default().replace(":n]", &format!(":{n}]"));
        let find = |pattern: &str| Regex::new(pattern).unwrap().captures(&help);
        let named_line = find(r"(?:at|before) line (\d+)").map(|it| it[1].parse().unwrap());
        let construct = finding.construct.as_ref().map(|it| it.line);
        let replace = |text: &mut String, old: &str, new: &str| {
            *text = Regex::new(old).unwrap().replace(text, regex_lite::NoExpand(new)).into();
        };
        if let Some(found) =
            find(r"add `(#pragma omp target update .*?)`.* before (the kernel|this|line)")
        {
            let line =
                if &found[2] == "the kernel" { construct } else { named_line.or(finding.line) };
            self.insert(line.unwrap(), &found[1]);
        } else if let Some(found) = find(r"use `map\((\w+): (\w+).*?` in place of `(\w+)`") {
            let old = format!(r"map\({} : {}", &found[3], &found[2]);
            replace(
                self.at(named_line.unwrap()),
                &old,
                &format!("map({} : {}", &found[1], &found[2]),
            );
        } else if let Some(found) = find(r"`(map\((\w+)\[[^`]*)` in (its )?place") {
            replace(self.at(construct.unwrap()), &format!(r"\w+\({}\)", &found[2]), &found[1]);
        } else if let Some(found) =
            find(r"add `((?:map|private)\(.*?)`").filter(|_| !help.contains("plain pointer"))
        {
            *self.at(named_line.or(construct).unwrap()) += &format!(" {}", &found[1]);
        } else if let Some(found) = find(r"add `(reduction\(.*?)` to each directive") {
            let shares = Regex::new(r"^#pragma omp .*\b(teams|parallel)\b").unwrap();
            let lacking = self
                .0
                .iter_mut()
                .filter(|(_, it)| shares.is_match(it) && !it.contains("reduction"));
            lacking.for_each(|(_, directive)| *directive += &format!(" {}", &found[1]));
        } else if let Some(found) = find(r"put `(#pragma omp atomic)` before each update") {
            self.insert(finding.line.unwrap(), &found[1]);
        } else {
            return false;
        }
        true
    }
}

/// Follows the advice for each defect that is one file of C or C++. Returns for how many there was any.
fn follow_all(clang: u32, on_gpu: bool) -> usize {
    let (sandbox, mut followed) = (Sandbox::new(), 0);
    for path in fs::read_dir(DEFECTS).unwrap().map(|entry| entry.unwrap().path()) {
        let (name, source) =
            (path.file_name().unwrap().to_str().unwrap(), fs::read_to_string(&path));
        let (Some((_, "c" | "cpp")), Ok(source)) = (name.rsplit_once('.'), source) else {
            continue;
        };
        let needs = field(&source, "needs").unwrap();
        let is_special =
            field(&source, "ranks").is_some() || field(&source, "compiler") == Some("gcc");
        // Headers that are preprocessed for the host do not suit a GPU.
        if is_special || needs.contains("gpu") != on_gpu || on_gpu && source.contains("#include <")
        {
            continue;
        }
        let (command, device) =
            (if name.ends_with(".c") { "cc" } else { "c++" }, if on_gpu { "--gpu" } else { "" });
        let findings = |file: &str| {
            let line = format!(
                "env SIMRUN_CC=clang-{clang} simrun {command} {device} --check -g -O0 -w -o app"
            );
            let built = Ran::of(sandbox.command(&line).arg(file));
            assert_eq!(built.status, Some(0), "{}", built.shown());
            let ran = sandbox.run("timeout 120 simrun exec --report report.json ./app");
            (sandbox.report("report.json").findings, ran)
        };
        let preprocessed =
            Ran::of(sandbox.command(&format!("clang-{clang} -fopenmp -E")).arg(&path)).success();
        let (mut lines, finding) =
            (Lines::of(&preprocessed, name), findings(path.to_str().unwrap()).0.pop());
        if finding.as_ref().is_some_and(|it| lines.follow(it, field(&source, "n").unwrap_or("n"))) {
            let text: Vec<_> = lines.0.into_iter().map(|(_, text)| text).collect();
            sandbox.write(name, text.join("\n"));
            let (left, ran) = findings(name);
            assert!(
                left.is_empty() && ran.is_quiet(),
                "{name}, after {:?}: {}",
                finding.unwrap().help,
                ran.shown()
            );
            followed += 1;
        }
    }
    followed
}

#[test]
fn following_the_advice_removes_the_finding() {
    assert!(follow_all(19, false) >= 25);
}

#[test]
fn following_the_advice_removes_the_finding_with_clang_22() {
    assert!(follow_all(22, false) >= 25);
}

#[test]
fn following_the_advice_removes_a_race_inside_a_kernel() {
    assert!(follow_all(22, true) >= 4);
}

/// The findings of `app.cpp` and of `vendor/gtest.h`, which stands for a test framework.
fn findings_of(source: &str) -> Vec<Finding> {
    let sandbox = Sandbox::new();
    let framework = "template <class T> bool equal(const T &a, const T &b) { return a == b; }\n";
    sandbox.write("vendor/gtest.h", framework).write("app.cpp", source);
    sandbox.run("simrun c++ --check -g app.cpp -o app").success();
    sandbox.run("simrun exec --report report.json ./app");
    sandbox.report("report.json").findings
}

fn lines(findings: &[Finding]) -> Vec<(Option<u32>, Option<u32>)> {
    findings.iter().map(|it| (it.line, it.other.as_ref().map(|other| other.line))).collect()
}

#[test]
fn a_stale_read_names_the_users_own_line_and_whoever_changed_the_other_copy() {
    let findings = findings_of(
        r#"#include <algorithm>
        #include "vendor/gtest.h"
        int main() {
          int a[8] = {}, b[8] = {}, seen = 0;
        #pragma omp target enter data map(to : a, b)
          std::fill(a, a + 4, 1);
          a[4] = 2;
        #pragma omp target
          b[0] = a[0];
        #pragma omp target
          b[4] = a[4] + 1;
          b[1] = 1, b[2] = 2;
        #pragma omp target
          b[5] = 1;
          seen += equal(b[4], 0);
          seen += equal(b[4], 1) + b[4];
          return seen + b[5];
        }"#,
    );
    let expected = [(9, 6), (11, 7), (15, 10), (17, 13)];
    assert_eq!(lines(&findings), expected.map(|(line, other)| (Some(line), Some(other))));
    let help = findings[2].help.as_ref().unwrap();
    assert!(help.contains("for just the elements that a kernel changes"), "{help}");
}

#[test]
fn data_that_an_allocator_maps_is_told_apart_by_the_stack_of_its_mapping() {
    let findings = findings_of(
        "int *allocate(int n) {
          int *p = new int[n]();
        #pragma omp target enter data map(alloc : p[0 : n])
          return p;
        }
        int main() {
          int *x = allocate(4), sum = 0;
          int *y = allocate(4);
        #pragma omp target map(sum)
          sum = x[0] + x[1] + y[0];
        }",
    );
    let callers: Vec<_> = findings.iter().map(|it| it.mapping_stack[1].line).collect();
    assert_eq!(callers, [Some(7), Some(8)]);
    let help = findings[1].help.as_ref().unwrap();
    assert!(
        help.contains("update to(y[0:n])") && findings[1].rendered.contains("when it was mapped"),
        "{help}"
    );
}

#[test]
fn a_free_is_a_race_whether_the_copy_comes_before_it_or_after() {
    for (before, after) in [("usleep(100000);", ""), ("", "usleep(100000);")] {
        let findings = findings_of(&format!(
            "#include <unistd.h>
            int main() {{
              int *p = new int[8](), gate;
            #pragma omp parallel num_threads(2)
            #pragma omp single
              {{
            #pragma omp task depend(out : gate)
                {{ {after} }}
            #pragma omp target nowait map(p[0 : 8]) depend(in : gate)
                p[0] = 1;
                {before} p[1] = 1;
                delete[] p;
              }}
            }}"
        ));
        assert_eq!(lines(&findings), [(Some(12), Some(9))], "{findings:#?}");
    }
}
