//! A forked child gets devices of its own, unless its parent had data on them.

use crate::sandbox::Sandbox;

/// The parent offloads, and keeps on device 0 what its first argument says. The child then offloads to
/// the device that the second names, with a mistake if there is a third.
const FORKS: &str = r#"#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
static int on(int device, int is_wrong) {
  int number = -1, old = 1;
#pragma omp target data device(device) map(to : old)
  {
    old = 1 - is_wrong;
#pragma omp target teams device(device) map(from : number) map(to : old) num_teams(1)
    number = omp_get_device_num() * old;
  }
  return number;
}
int main(int count, char **words) {
  static int kept;
  void *buffer = *words[1] == 'b' ? omp_target_alloc(8, 0) : NULL;
  int status = on(0, 0) + on(1, 0);
#pragma omp target enter data map(to : kept) if (*words[1] == 'm')
  if (!fork()) {
    omp_target_free(buffer, 0);
    printf("child on %d, ", on(atoi(words[2]), count > 3));
    exit(0);
  }
  wait(&status);
  printf("status %d, parent on %d", WEXITSTATUS(status), on(1, 0));
}"#;

#[test]
fn a_child_has_its_own_device_or_an_error_that_says_why_not() {
    let sandbox = Sandbox::with_app(FORKS, "");
    for isolation in ["process", "none"] {
        let run =
            |words| sandbox.run(&format!("simrun exec --isolation {isolation} ./app {words}"));
        assert_eq!(run("nothing 0").success(), "child on 0, status 0, parent on 1");
        assert_eq!(run("mapping 1").success(), "child on 1, status 0, parent on 1");
        for (words, cause) in
            [("mapping 0", "data is mapped"), ("buffer 0", "buffers from omp_target_alloc")]
        {
            let ran = run(words);
            assert_eq!(ran.stdout, "status 1, parent on 1");
            ran.assert_fails(0, "it belongs to the parent of this forked process");
            ran.assert_fails(0, cause);
        }
    }
}

#[test]
fn the_checker_follows_into_a_child() {
    let sandbox = Sandbox::with_app(FORKS, "-g --check");
    for isolation in ["process", "none"] {
        let exec = format!("simrun exec --isolation {isolation} ./app nothing 1");
        assert_eq!(sandbox.run(&exec).success(), "child on 1, status 0, parent on 1");
        sandbox.run(&format!("{exec} wrong")).assert_fails(66, "stale-read");
    }
}
