//! `hwperf setup`: writes the PMDA directory from what is compiled in, so that `cargo install`
//! gives a whole agent. `Install` and the packages get their files the same way.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap_complete::Shell;

use super::output::file::check_replaceable;
use super::output::{CommandResult, print_lines};
use super::{manual, trace};
use crate::os::fs::{about, with_path};
use crate::os::{self, pcp_env};

/// Files of the source tree, as listed by `build.rs`.
const CONFIG: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/config_files.rs"));
/// The one directory whose every file is ours, so that an upgrade can drop some.
const SHIPPED: &str = "shipped";
const PROGRAM: u32 = 0o755;
const DATA: u32 = 0o644;

/// Write the agent's PMDA directory, ready for its Install script
///
/// Copies this program and the pmdahwperf beside it, and adds the scripts, the namespace, the
/// drop-ins, the library for `trace`, the SELinux module, the man pages and the shell completions.
/// Use it after `cargo install`; a package or a source tree does not need it.
#[derive(clap::Args)]
pub struct Options {
    /// Where to write [default: $PCP_PMDAS_DIR/hwperf]
    #[arg(value_hint = clap::ValueHint::DirPath)]
    dir: Option<PathBuf>,
}

/// Mode and contents, by path within the directory.
type SetupFiles = BTreeMap<PathBuf, (u32, Vec<u8>)>;

pub fn run(options: Options, cli: clap::Command) -> CommandResult {
    let dir = options.dir.unwrap_or_else(|| pcp_env::pmdas_dir().join("hwperf"));
    let files = files(&cli)?;
    if dir.join("Install").is_symlink() {
        return Err(format!(
            "{}: belongs to the hwperf package; upgrade that instead",
            dir.display()
        )
        .into());
    }
    let is_earlier_output = dir.join(SHIPPED).join("config/hwperf.toml").exists();
    if is_earlier_output { keep_edits(&dir) } else { refuse_foreign(&dir, &files) }?;
    for (name, (mode, contents)) in &files {
        write(&dir.join(name), *mode, contents)?;
    }
    if is_earlier_output {
        prune(&dir, Path::new(SHIPPED), &files)?;
    }
    print_lines(&[format!("Now run: sudo {}", dir.join("Install").display())])?;
    Ok(ExitCode::SUCCESS)
}

/// A PMDA directory that has not been set up may hold an admin's `domain.h`, or a lockfile.
fn refuse_foreign(dir: &Path, files: &SetupFiles) -> Result<(), String> {
    let in_use = |dir: &Path| fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some());
    if in_use(dir) && !dir.ends_with("hwperf") {
        return Err(format!("{}: holds other files; name a new or empty directory", dir.display()));
    }
    files.iter().try_for_each(|(name, (_, contents))| {
        // An attempt that was interrupted has left some of the files.
        let is_same = |mut file: File| {
            let mut found = Vec::new();
            file.read_to_end(&mut found).is_ok() && found == *contents
        };
        check_replaceable(&dir.join(name), "from an earlier `hwperf setup`", is_same)
    })
}

fn keep_edits(dir: &Path) -> Result<(), String> {
    let script = concat!(include_str!("../../packaging/scripts/keep-edits"), r#"keep_edits "$0""#);
    let dir = PathBuf::from_iter(std::path::absolute(dir).map_err(about(dir))?.components());
    let status = Command::new("/bin/sh").args(["-c", script]).arg(&dir).status();
    match status.is_ok_and(|status| status.success()) {
        true => Ok(()),
        false => Err(format!(
            "{}: nothing was replaced, since edited drop-ins could not be kept",
            dir.display()
        )),
    }
}

fn files(cli: &clap::Command) -> io::Result<SetupFiles> {
    let tool = std::env::current_exe()?;
    let agent = tool.with_file_name("pmdahwperf");
    let read = |path: &Path| fs::read(path).map_err(with_path(path));
    let mut files = SetupFiles::from([
        ("hwperf".into(), (PROGRAM, read(&tool)?)),
        ("pmdahwperf".into(), (PROGRAM, read(&agent)?)),
        (trace::LIBRARY_NAME.into(), (DATA, trace::LIBRARY.into())),
        ("Install".into(), (PROGRAM, include_bytes!("../../Install").into())),
        ("Remove".into(), (PROGRAM, include_bytes!("../../Remove").into())),
        ("pmns".into(), (DATA, printed_by(&agent, "pmns")?)),
        ("help".into(), (DATA, printed_by(&agent, "help")?)),
    ]);
    let mut ship = |name: &str, contents: &[u8]| {
        let mode = if contents.starts_with(b"#!") { PROGRAM } else { DATA };
        files.insert(Path::new(SHIPPED).join(name), (mode, contents.into()));
    };
    for (name, contents) in CONFIG {
        ship(&grouped(name), contents);
    }
    ship("include/hwperf_cuda.h", trace::HEADER);
    ship("perfevent-rules", include_bytes!("../../packaging/scripts/perfevent-rules"));
    ship("selinux/hwperf.cil", include_bytes!("../../packaging/selinux/hwperf.cil"));
    ship("selinux/hwperf.te", include_bytes!("../../packaging/selinux/hwperf.te"));
    ship("share/man/man1/hwperf.1", &manual::page(cli.clone())?);
    ship("share/man/man1/pmdahwperf.1", include_bytes!("../../man/pmdahwperf.1"));
    ship("share/man/man5/hwperf.toml.5", include_bytes!("../../man/hwperf.toml.5"));
    for (shell, name) in [
        (Shell::Bash, "share/bash-completion/completions/hwperf"),
        (Shell::Fish, "share/fish/vendor_completions.d/hwperf.fish"),
        (Shell::Zsh, "share/zsh/site-functions/_hwperf"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut cli.clone(), "hwperf", &mut script);
        ship(name, &script);
    }
    Ok(files)
}

/// pmlogconf and pmieconf want each agent's files in a directory of its own.
fn grouped(name: &str) -> String {
    ["config/pmlogconf/", "config/pmieconf/"]
        .iter()
        .find_map(|tool| {
            let file = name.strip_prefix(tool).filter(|file| !file.contains('/'))?;
            Some(format!("{tool}hwperf/{file}"))
        })
        .unwrap_or_else(|| name.into())
}

/// Asking the agent also proves that it can run here, before anything is written.
fn printed_by(agent: &Path, what: &str) -> io::Result<Vec<u8>> {
    let output = Command::new(agent).args(["--print", what]).output().map_err(with_path(agent))?;
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(with_path(agent)(io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii()))))
    }
}

fn write(path: &Path, mode: u32, contents: &[u8]) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        let made = DirBuilder::new().recursive(true).mode(0o755).create(parent);
        made.map_err(with_path(path))?;
    }
    os::fs::replace(path, mode, contents)
}

fn prune(dir: &Path, below: &Path, keep: &SetupFiles) -> io::Result<()> {
    for entry in fs::read_dir(dir.join(below))? {
        let entry = entry?;
        let name = below.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            prune(dir, &name, keep)?;
        } else if !keep.contains_key(&name) {
            fs::remove_file(entry.path()).map_err(with_path(&entry.path()))?;
        }
    }
    Ok(())
}
