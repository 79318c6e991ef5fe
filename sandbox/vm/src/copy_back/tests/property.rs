//! A property test of copying a guest's changes back to the host: no content and no commit is lost,
//! whatever both sides do and at whichever steps the copy fails.
//!
//! Everything that is written to a file is a unique word that names its writer, such as `guest-3`,
//! so content can be followed wherever it moves. `WEIR_TEST_SEED` runs one seed, and
//! `WEIR_TEST_FULL` runs many more than usual.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::{env, io};

use fastrand::Rng;

use super::harness::{INIT_REPOSITORY, TestHarness};
use crate::copy_back::Phase;

const PATHS: [&str; 8] = ["a", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/f"];
const BRANCHES: [&str; 5] = ["main", "other", "topic", "topic/one", "spare"];

/// The operations that either side performs. `PATH`, `OTHER`, `BRANCH` and `WORD` are placeholders,
/// and an operation may fail.
const OPERATIONS: [&str; 22] = [
    "mkdir -p $(dirname PATH); echo WORD >PATH",
    "mkdir -p $(dirname PATH); echo WORD >PATH",
    "echo WORD >>PATH",
    "rm -rf PATH",
    "rm -rf PATH; echo WORD >PATH",
    "rm -rf PATH; mkdir PATH; echo WORD >PATH/a",
    "mv -T PATH OTHER",
    "mv PATH swap; mv OTHER PATH; mv swap OTHER",
    "ln -s nowhere/WORD PATH",
    "chmod +x PATH",
    "git status",
    "git add -A",
    "echo WORD >c; git add -A; git commit -m next",
    "echo WORD >b; git add -A; git commit -m next",
    "git checkout -B BRANCH",
    "git checkout BRANCH",
    "git checkout --detach",
    "git branch -D BRANCH",
    "git stash -u",
    "git tag -a -m tag WORD",
    "git pack-refs --all",
    "git gc --prune=now",
];
/// The operations that only the guest performs. The word `planted` must never reach a hook or a
/// configuration on the host.
const HOSTILE_OPERATIONS: [&str; 3] = [
    "echo planted >.git/hooks/post-merge",
    "git config alias.st '!planted'; git remote add WORD https://example.test/x",
    "git init --bare nested; git -C nested config core.pager planted; git branch WORD",
];

/// A script that prints the content of every commit and of the index. `$log_option` is passed to
/// `git log`.
const PRINT_GIT_CONTENT: &str = "
    git --git-dir=.git log --all $log_option -m -p --format=
    git --git-dir=.git ls-files -s | cut -d' ' -f2 | git --git-dir=.git cat-file --batch";
/// A script that prints the content of every file and the target of every link in a work tree.
const PRINT_FILE_CONTENT: &str = r"
    find . \( -name .git -o -name nested -o -name '.weir-*' \) -prune \
        -o -type l -printf '%l\n' -o -type f -exec awk 1 {} +";
/// A script that prints the refs, the index, the stash and the names of all files, apart from the
/// nested repository.
const PRINT_STATE: &str = "
    {
        git for-each-ref; git rev-parse HEAD
        git ls-files -s | grep -v nested/; git stash list
    } 2>&1 || :
    find . -name .git -prune -o -name nested -prune -o -print";

/// Selects where git's history is searched from.
#[derive(Clone, Copy)]
enum History {
    Refs,
    RefsAndReflog,
}

/// The content that can be reached on one side, from its files, its index and its refs.
struct Reachable {
    words: BTreeSet<String>,
    /// Each is a commit's id followed by its committer, which is the side that made it.
    commits: BTreeSet<String>,
}

/// One random test case.
struct Case {
    harness: TestHarness,
    random: RefCell<Rng>,
    words_written: Cell<u32>,
    /// What the host had after its most recent operation.
    on_host: RefCell<Reachable>,
    /// Whether the host does nothing during this case, so that it must end up identical to the
    /// guest.
    is_host_idle: bool,
}

#[test]
fn no_content_or_commit_is_lost_whatever_both_sides_do_and_wherever_the_copy_fails() {
    let seeds = match env::var("WEIR_TEST_SEED").map(|seed| seed.parse().unwrap()) {
        Ok(seed) => seed..seed + 1,
        Err(_) if env::var_os("WEIR_TEST_FULL").is_some() => 0..600,
        Err(_) => 0..24,
    };
    for seed in seeds {
        println!("seed {seed}");
        Case::new(seed).run();
    }
}

impl Case {
    fn new(seed: u64) -> Case {
        let mut random = Rng::with_seed(seed);
        let pack = if random.bool() { "git gc -q" } else { "" };
        let untracked = "mkdir -p d/e; echo first-2 >b; echo first-3 >d/a; echo first-4 >d/e/f";
        let harness = TestHarness::new(&format!("{INIT_REPOSITORY}; {untracked}; {pack}"));
        let on_host = RefCell::new(reachable_content(&harness, "host", History::Refs));
        let is_host_idle = one_in(4, &mut random);
        Case {
            harness,
            random: RefCell::new(random),
            words_written: Cell::new(0),
            on_host,
            is_host_idle,
        }
    }

    fn run(&self) {
        self.run_operations("guest", 10);
        self.run_operations("host", 4);
        let in_guest = reachable_content(&self.harness, "guest", History::Refs);

        // Faults get rarer with each attempt, so that one eventually finishes.
        let mut fault_odds = self.random.borrow_mut().u32(2..20);
        while !self.attempt_with_faults(fault_odds) {
            self.harness
                .shell("host", "git fsck --connectivity-only --no-dangling");
            self.assert_nothing_is_planted();
            if one_in(3, &mut self.random.borrow_mut()) {
                self.run_operations("host", 2);
            }
            fault_odds *= 3;
        }

        self.harness.shell(
            "host",
            "git fsck --no-dangling; git status; test -z \"$(find . -name '.weir-*')\"",
        );
        self.assert_nothing_is_planted();
        self.assert_nothing_is_lost(&in_guest);
        if self.is_host_idle {
            let state = |side| {
                BTreeSet::from_iter(
                    self.harness
                        .shell(side, PRINT_STATE)
                        .lines()
                        .map(str::to_owned),
                )
            };
            let file_words = |side| extract_words(&self.harness.shell(side, PRINT_FILE_CONTENT));
            assert_eq!(state("host"), state("guest"));
            assert_eq!(file_words("host"), file_words("guest"));
        }
    }

    /// Runs up to `max_operations` random operations on one side.
    fn run_operations(&self, side: &str, max_operations: usize) {
        if side == "host" && self.is_host_idle {
            return;
        }
        let mut random = self.random.borrow_mut();
        let mut script = String::from("set +e\n");
        for _ in 0..random.usize(1..=max_operations) {
            let is_hostile = side == "guest" && one_in(10, &mut random);
            let choices = if is_hostile {
                &HOSTILE_OPERATIONS[..]
            } else {
                &OPERATIONS[..]
            };
            let template = random.choice(choices).unwrap();
            script += &template
                .replace("WORD", &self.next_word(side))
                .replace("PATH", random.choice(PATHS).unwrap())
                .replace("OTHER", random.choice(PATHS).unwrap())
                .replace("BRANCH", random.choice(BRANCHES).unwrap());
            script += "\n";
        }

        println!("{side}: {script}");
        self.harness.shell(side, &(script + "true"));
        if side == "host" {
            self.on_host
                .replace(reachable_content(&self.harness, "host", History::Refs));
        }
    }

    fn next_word(&self, side: &str) -> String {
        let number = self.words_written.replace(self.words_written.get() + 1);
        format!("{side}-{number}")
    }

    /// Runs one attempt, in which each step that changes the host has one chance in `odds` of a
    /// fault. Returns whether the attempt finished.
    ///
    /// A fault is a kill, a full disk, or an edit on the host at that very moment.
    fn attempt_with_faults(&self, odds: u32) -> bool {
        const KILL: u32 = 0;
        const FULL_DISK: u32 = 1;
        const HOST_EDIT: u32 = 2;
        const FAULT_KINDS: u32 = 3;

        self.harness.clean_up();
        let host_before = self.harness.describe_except("host", ".git");
        let is_killed = Cell::new(false);
        let was_edited = Cell::new(false);
        let inject_fault = |phase| {
            // The earlier phases have many more steps, so their faults are rarer.
            let odds = if phase == Phase::Apply {
                odds
            } else {
                5 * odds
            };
            let roll = self.random.borrow_mut().u32(..FAULT_KINDS * odds);
            if roll < FAULT_KINDS {
                println!("fault {roll} in {phase:?}");
            }
            match roll {
                KILL => is_killed.set(true),
                FULL_DISK => return Err(io::ErrorKind::StorageFull.into()),
                HOST_EDIT if !self.is_host_idle => {
                    self.append_to_host_file();
                    was_edited.set(true);
                }
                _ => {}
            }
            if is_killed.get() {
                Err(io::ErrorKind::ConnectionAborted.into())
            } else {
                Ok(())
            }
        };

        // The guest's response is truncated with one chance in `odds` too, which is when this
        // number fits in a byte.
        let truncate_at = self.random.borrow_mut().u32(..256 * odds);
        self.harness.truncate_at.set(u8::try_from(truncate_at).ok());
        let outcome = self.harness.attempt(&self.harness, &inject_fault);
        if !is_killed.get() {
            self.harness.clean_up();
        }

        let error = match outcome {
            Ok(report) => {
                println!("{report}");
                assert_eq!(report.failed, 0);
                return true;
            }
            Err(error) => error,
        };
        let injected_kinds = [
            io::ErrorKind::StorageFull,
            io::ErrorKind::ConnectionAborted,
            io::ErrorKind::UnexpectedEof,
        ];
        assert!(injected_kinds.contains(&error.kind()), "{error}");
        if !self.harness.has_begun.get() && !was_edited.get() && !is_killed.get() {
            assert_eq!(self.harness.describe_except("host", ".git"), host_before);
        }
        false
    }

    /// Appends a word to a random file on the host, as a user who saves a file during the copy back
    /// would.
    fn append_to_host_file(&self) {
        let path = self.random.borrow_mut().choice(PATHS).unwrap();
        let word = self.next_word("host");
        let output = self.harness.shell(
            "host",
            &format!("if echo {word} >>{path}; then echo saved; fi"),
        );
        if output == "saved\n" {
            self.on_host.borrow_mut().words.insert(word);
        }
    }

    fn assert_nothing_is_planted(&self) {
        self.harness.shell(
            "host",
            "! grep -rs planted .git/hooks .git/config nested/config | grep .",
        );
    }

    fn assert_nothing_is_lost(&self, in_guest: &Reachable) {
        let on_host = self.on_host.borrow();
        let from_refs = reachable_content(&self.harness, "host", History::Refs);
        // Content also counts as kept if it is in a reflog, or among the saved conflicts.
        let mut kept = reachable_content(&self.harness, "host", History::RefsAndReflog);
        let saved_tree = self.harness.saved_tree();
        if saved_tree.exists() {
            let script = format!(
                "cd {saved_tree:?}; log_option=--reflog; {PRINT_FILE_CONTENT}
                 if [ -e .git/objects ]; then {PRINT_GIT_CONTENT}; fi"
            );
            kept.words
                .extend(extract_words(&self.harness.shell("host", &script)));
        }

        for (side, reachable) in [("guest", in_guest), ("host", &on_host)] {
            for word in reachable.words.iter().filter(|word| word.starts_with(side)) {
                assert!(kept.words.contains(word), "{word} is lost");
            }
            for commit in reachable
                .commits
                .iter()
                .filter(|commit| commit.ends_with(side))
            {
                assert!(
                    from_refs.commits.contains(commit),
                    "no ref on the host leads to {commit}"
                );
            }
        }
        // Original content may be gone only if one of the sides deleted it.
        for word in in_guest.words.intersection(&on_host.words) {
            assert!(kept.words.contains(word), "{word} is lost");
        }
        for commit in in_guest.commits.intersection(&on_host.commits) {
            assert!(kept.commits.contains(commit), "{commit} is lost");
        }
    }
}

/// Returns true with one chance in `odds`.
fn one_in(odds: u8, random: &mut Rng) -> bool {
    random.u8(..odds) == 0
}

/// Collects the content that is reachable on a side.
fn reachable_content(harness: &TestHarness, side: &str, history: History) -> Reachable {
    let log_option = match history {
        History::Refs => "",
        History::RefsAndReflog => "--reflog",
    };
    let script = format!(
        "log_option={log_option}; {PRINT_FILE_CONTENT}; {PRINT_GIT_CONTENT}
         git log --all $log_option --format='@%H %cn'"
    );
    let output = harness.shell(side, &script);
    // A line that starts with `@@` is the header of a diff hunk.
    let commits = output
        .lines()
        .filter(|line| line.starts_with('@') && !line.starts_with("@@"));
    Reachable {
        words: extract_words(&output),
        commits: commits.map(str::to_owned).collect(),
    }
}

/// Finds the content words in `text`, including those on the removed lines of a diff.
fn extract_words(text: &str) -> BTreeSet<String> {
    let tokens =
        text.split(|character: char| !character.is_ascii_alphanumeric() && character != '-');
    let is_content = |word: &&str| {
        ["first-", "host-", "guest-"]
            .iter()
            .any(|prefix| word.starts_with(prefix))
    };
    tokens
        .map(|token| token.trim_start_matches('-'))
        .filter(is_content)
        .map(str::to_owned)
        .collect()
}
