//! Random file and git operations on both sides, and faults at random steps of the copy back, lose nothing.
//!
//! Each file's content is a word that names who wrote it, so content can be followed wherever it goes.
//! `WEIR_TEST_SEED` runs one seed, and `WEIR_TEST_FULL` many more.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::{env, io};

use fastrand::Rng;

use super::Phase;
use super::rig::{INIT_REPOSITORY, TestHarness};

const PATHS: [&str; 8] = ["a", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/f"];
const BRANCHES: [&str; 5] = ["main", "other", "topic", "topic/one", "spare"];
/// `PATH`, `OTHER`, `BRANCH` and `WORD` are filled in. An operation that fails is simply one that did less.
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
/// What only the guest tries. The host must never have the word in a file that its git obeys.
const HOSTILE_OPERATIONS: [&str; 3] = [
    "echo planted >.git/hooks/post-merge",
    "git config alias.st '!planted'; git remote add WORD https://example.test/x",
    "git init --bare nested; git -C nested config core.pager planted; git branch WORD",
];
/// Prints all the content of a repository, given as `$G`.
const PRINT_GIT_CONTENT: &str =
    "git --git-dir=$G log --all $R -m -p --format=; git --git-dir=$G ls-files -s | cut -d' ' -f2 |
    git --git-dir=$G cat-file --batch";
const PRINT_FILE_CONTENT: &str = r"find . \( -name .git -o -name nested -o -name '.weir-*' \) -prune -o -type l -printf '%l\n' \
    -o -type f -exec awk 1 {} +";

/// What one side can get at.
struct Reachable {
    words: BTreeSet<String>,
    /// Each is a commit's id and its committer.
    commits: BTreeSet<String>,
}

struct Case {
    harness: TestHarness,
    random: RefCell<Rng>,
    written: Cell<u32>,
    /// What the host had after it last did something.
    on_host: RefCell<Reachable>,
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
        let on_host = RefCell::new(reachable_content(&harness, "host", ""));
        Case {
            harness,
            is_host_idle: random.u8(..4) == 0,
            random: RefCell::new(random),
            written: Cell::new(0),
            on_host,
        }
    }

    fn run(&self) {
        self.run_operations("guest", 10);
        self.run_operations("host", 4);
        let in_guest = reachable_content(&self.harness, "guest", "");
        // Each attempt gets further than the last, on the whole.
        let mut odds = self.random.borrow_mut().u32(2..20);
        while !self.attempt(odds) {
            self.harness.shell("host", "git fsck --connectivity-only --no-dangling");
            self.check_nothing_is_planted();
            if self.random.borrow_mut().u8(..3) == 0 {
                self.run_operations("host", 2);
            }
            odds *= 3;
        }
        self.harness.shell("host", "git fsck --no-dangling; git status; test -z \"$(find . -name '.weir-*')\"");
        self.check_nothing_is_planted();
        self.check_nothing_is_lost(&in_guest);
        if self.is_host_idle {
            let state = "git for-each-ref; git rev-parse HEAD; git ls-files -s | grep -v nested/; git stash list";
            let state = format!("{{ {state}; }} 2>&1 || :; find . -name .git -prune -o -name nested -prune -o -print");
            let sorted = |side| BTreeSet::from_iter(self.harness.shell(side, &state).lines().map(str::to_owned));
            assert_eq!(sorted("host"), sorted("guest"));
            assert_eq!(
                extract_words(&self.harness.shell("host", PRINT_FILE_CONTENT)),
                extract_words(&self.harness.shell("guest", PRINT_FILE_CONTENT))
            );
        }
    }

    /// Runs up to `most` random operations on one side.
    fn run_operations(&self, side: &str, max_operations: usize) {
        if side == "host" && self.is_host_idle {
            return;
        }
        let mut random = self.random.borrow_mut();
        let mut script = String::from("set +e\n");
        for _ in 0..random.usize(1..=max_operations) {
            let choices =
                if side == "guest" && random.u8(..10) == 0 { &HOSTILE_OPERATIONS[..] } else { &OPERATIONS[..] };
            let operation = random.choice(choices).unwrap().replace("WORD", &self.next_word(side));
            let operation = operation.replace("PATH", random.choice(PATHS).unwrap());
            let operation = operation.replace("OTHER", random.choice(PATHS).unwrap());
            script += &(operation.replace("BRANCH", random.choice(BRANCHES).unwrap()) + "\n");
        }
        println!("{side}: {script}");
        self.harness.shell(side, &(script + "true"));
        if side == "host" {
            self.on_host.replace(reachable_content(&self.harness, "host", ""));
        }
    }

    fn next_word(&self, side: &str) -> String {
        format!("{side}-{}", self.written.replace(self.written.get() + 1))
    }

    /// One attempt, in which each step has one chance in `odds` of meeting a fault. True if it ran to its end.
    fn attempt(&self, odds: u32) -> bool {
        self.harness.clean_up();
        let before = (!self.harness.has_begun.get()).then(|| self.harness.listing("host", ".git"));
        let (is_killed, was_edited) = (Cell::new(false), Cell::new(false));
        let fault = |phase| {
            let odds = if phase == Phase::Apply { odds } else { 5 * odds };
            let roll = self.random.borrow_mut().u32(..3 * odds);
            if roll < 3 {
                println!("fault {roll} in {phase:?}");
            }
            match roll {
                0 => is_killed.set(true),
                1 => return Err(io::ErrorKind::StorageFull.into()),
                2 if !self.is_host_idle => {
                    // The user saves a file at this very moment.
                    let (path, word) = (self.random.borrow_mut().choice(PATHS).unwrap(), self.next_word("host"));
                    if self.harness.shell("host", &format!("if echo {word} >>{path}; then echo saved; fi")) == "saved\n"
                    {
                        self.on_host.borrow_mut().words.insert(word);
                    }
                    was_edited.set(true);
                }
                _ => {}
            }
            if is_killed.get() { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
        };
        let truncate_at = self.random.borrow_mut().u32(..256 * odds);
        self.harness.truncate_at.set(u8::try_from(truncate_at).ok());
        let outcome = self.harness.attempt(&self.harness, &fault);
        if !is_killed.get() {
            self.harness.clean_up();
        }
        let error = match outcome {
            Ok(conflicts) => {
                println!("{conflicts}");
                assert_eq!(conflicts.failed, 0);
                return true;
            }
            Err(error) => error,
        };
        let injected = [io::ErrorKind::StorageFull, io::ErrorKind::ConnectionAborted, io::ErrorKind::UnexpectedEof];
        assert!(injected.contains(&error.kind()), "{error}");
        if let Some(before) = before.filter(|_| !self.harness.has_begun.get() && !was_edited.get() && !is_killed.get())
        {
            assert_eq!(self.harness.listing("host", ".git"), before);
        }
        false
    }

    fn check_nothing_is_planted(&self) {
        self.harness.shell("host", "! grep -rs planted .git/hooks .git/config nested/config | grep .");
    }

    fn check_nothing_is_lost(&self, in_guest: &Reachable) {
        let (on_host, now) = (self.on_host.borrow(), reachable_content(&self.harness, "host", ""));
        let mut found = reachable_content(&self.harness, "host", "--reflog");
        let saved = self.harness.saved_tree();
        if saved.exists() {
            let in_git = format!("if [ -e .git/objects ]; then G=.git R=--reflog; {PRINT_GIT_CONTENT}; fi");
            found.words.extend(extract_words(
                &self.harness.shell("", &format!("cd {saved:?}; {PRINT_FILE_CONTENT}; {in_git}")),
            ));
        }
        for (side, reachable) in [("guest", in_guest), ("host", &on_host)] {
            for word in reachable.words.iter().filter(|word| word.starts_with(side)) {
                assert!(found.words.contains(word), "{word} is lost");
            }
            for commit in reachable.commits.iter().filter(|commit| commit.ends_with(side)) {
                assert!(now.commits.contains(commit), "no ref on the host leads to {commit}");
            }
        }
        // What was there at first may go only if one side let it go.
        for word in in_guest.words.intersection(&on_host.words) {
            assert!(found.words.contains(word), "{word} is lost");
        }
        for commit in in_guest.commits.intersection(&on_host.commits) {
            assert!(found.commits.contains(commit), "{commit} is lost");
        }
    }
}

/// `more` is an option of `git log` that adds to where it starts from.
fn reachable_content(harness: &TestHarness, side: &str, log_option: &str) -> Reachable {
    let text = harness.shell(
        side,
        &format!(
            "G=.git R={log_option}; {PRINT_FILE_CONTENT}; {PRINT_GIT_CONTENT}; git log --all $R --format='@%H %cn'"
        ),
    );
    let commits = text.lines().filter(|line| line.starts_with('@') && !line.starts_with("@@"));
    Reachable { words: extract_words(&text), commits: commits.map(str::to_owned).collect() }
}

fn extract_words(text: &str) -> BTreeSet<String> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '-');
    let is_content = |word: &&str| ["first-", "host-", "guest-"].iter().any(|start| word.starts_with(start));
    words.map(|word| word.trim_start_matches('-')).filter(is_content).map(str::to_owned).collect()
}
