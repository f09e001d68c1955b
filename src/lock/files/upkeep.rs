//! Keeps the watched files in step with the config and the disk: makes, opens, replaces and
//! closes them.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use nix::unistd::{AccessFlags, eaccess};

use super::agent_file::{self, LockStatus, WatchedLockfile, open_regular};
use super::revoke::{Revocation, Successor};
use super::watched::{WatchedFile, WatchedFiles};
use super::{access, former, pointers};
use crate::lock::observation::{EarlierHold, Revoked};
use crate::lock::protocol::{
    ALIVE_BYTE, FileRole, Inode, Resources, RevocationNotice, agent_file_path, own_link,
    resolved_agent_file_path,
};
use crate::lock::settings::LockPolicy;
use crate::lock::sys;
use crate::os::fs::with_path;
use crate::os::trust;

/// How the files were found when they were last held against the config.
#[derive(Default)]
pub struct Condition {
    /// What keeps the lock from working as it should.
    pub problems: Vec<String>,
    /// Whether a file could not be opened, which is worth another try.
    pub is_incomplete: bool,
    /// Says so if another agent answers for one of the lockfiles.
    pub other_agent: Option<String>,
    /// The main lockfile's agent file, if the status may be written to it.
    pub status_file: Option<Arc<File>>,
}

pub struct Upkeep {
    /// The user that the agent runs as. A tool has none: it makes no file and answers through none.
    owner: Option<u32>,
    pub policy: Arc<LockPolicy>,
    pub files: WatchedFiles,
    pub condition: Condition,
    /// What earlier agents left in the agent files that this one has taken over.
    inherited: Vec<LockStatus>,
}

impl Upkeep {
    pub fn new(owner: Option<u32>, policy: Arc<LockPolicy>) -> Self {
        let inherited = if owner.is_some() { pointers::leave(&policy.paths) } else { Vec::new() };
        let condition = Condition::default();
        Self { owner, policy, files: WatchedFiles::new(), condition, inherited }
    }

    pub fn set_policy(&mut self, policy: Arc<LockPolicy>) {
        if self.owner.is_some() && policy.paths != self.policy.paths {
            self.inherited.extend(pointers::leave(&policy.paths));
        }
        self.policy = policy;
    }

    /// Opens whatever is now at the policy's paths, making what is missing.
    pub fn reconcile(&mut self) {
        for file in &mut self.files.all {
            file.was_obsolete = !file.is_current;
            file.is_current = false;
        }
        let last_status_file = std::mem::take(&mut self.condition).status_file;
        for (index, path) in self.policy.clone().paths.iter().enumerate() {
            if let Err(error) = self.track_pair(path, index == 0) {
                self.condition.problems.push(error.to_string());
                self.condition.is_incomplete = true;
            }
        }
        self.condition.problems.extend(self.condition.other_agent.clone());
        if let (Some(last), Some(new)) = (&last_status_file, &self.condition.status_file)
            && !Arc::ptr_eq(last, new)
        {
            agent_file::copy_status(last, new);
        }
        self.point_to_main_lockfile();
    }

    /// Watches the lockfiles that earlier agents still honoured, and gives the holds they knew of.
    pub fn take_over(&mut self) -> Vec<EarlierHold> {
        let Some(owner) = self.owner.filter(|_| !self.inherited.is_empty()) else {
            return Vec::new();
        };
        let statuses = std::mem::take(&mut self.inherited);
        let holders = || statuses.iter().flat_map(|status| &status.holders);
        let watched = statuses.iter().flat_map(|status| status.watched.clone());
        // `hwperf unlock` may have put a new file at a former path while no agent ran.
        let at_former_paths =
            statuses.iter().flat_map(|status| &status.lockfiles).filter_map(|path| {
                Some(WatchedLockfile { path: path.clone(), inode: Inode::at(path.as_ref())? })
            });
        let former = watched.chain(at_former_paths);
        let missing = former.filter(|former| self.files.position(former.inode).is_none());
        let likely = holders().filter_map(|holder| holder.pid).collect();
        for (path, file) in former::reopen(missing.collect(), likely, owner) {
            let revoked = RevocationNotice::all_in(&file).iter().map(|n| n.revoked).collect();
            let is_new =
                file.metadata().is_ok_and(|s| self.files.position(Inode::of(&s)).is_none());
            if is_new
                && revoked != Resources::BOTH
                && let Ok(index) = self.files.add(file, &path, FileRole::Lockfile)
            {
                self.files.all[index].revoked_earlier = revoked;
                self.files.all[index].noticed = revoked;
                path.parent().inspect(|directory| self.files.watches.watch_directory(directory));
            }
        }
        holders().filter_map(|holder| holder.as_earlier_hold()).collect()
    }

    /// Tracks a lockfile and its agent file. The main lockfile's agent file holds the status.
    fn track_pair(&mut self, path: &Path, is_main: bool) -> io::Result<()> {
        let weakness = access::make_directory(path, self.owner.is_some()).err();
        let is_trusted = weakness.is_none();
        self.condition.problems.extend(weakness.map(|why| format!("{}: {why}", path.display())));
        let real =
            fs::canonicalize(path).ok().filter(|_| is_trusted).unwrap_or_else(|| path.into());
        for directory in [path.parent(), real.parent()].into_iter().flatten() {
            self.files.watches.watch_directory(directory);
        }
        let lockfile = self.track(&real, &real, FileRole::Lockfile)?;
        if let Some(name) = sys::network_file_system(&self.files.all[lockfile].file) {
            let advice = "a lockfile must be local to the node, as one under /run/pcp is";
            self.condition.problems.push(format!("{} is on {name}; {advice}", path.display()));
        }
        let Some(owner) = self.owner else { return Ok(()) };
        let agent_path = agent_file_path(&real);
        let Some(file) = self.adopt_agent_file(&agent_path, is_main, is_trusted)? else {
            return Ok(());
        };
        access::govern_agent_file(&file, &agent_path, is_trusted.then_some(owner)).ok();
        let WatchedFile { file: lockfile, grant, .. } = &mut self.files.all[lockfile];
        // In a directory where users can put files, nothing but a mode is changed.
        if (is_trusted || self.policy.group().is_none())
            && let Err(error) =
                access::govern_lockfile(lockfile, &real, &self.policy.access, owner, grant)
            && self.policy.group().is_some()
        {
            let problem = format!("lock.group is not in force: {}: {error}", real.display());
            self.condition.problems.push(problem);
        }
        if is_trusted {
            self.adopt_successors(&real, owner);
            if is_main {
                self.condition.status_file = Some(file);
            }
        }
        if self.policy.max_hold.is_some()
            && let Some(directory) = real.parent()
            && let Err(error) = eaccess(directory, AccessFlags::W_OK)
        {
            let cause = format!("the agent cannot write {}: {}", directory.display(), error.desc());
            self.condition.problems.push(format!("lock.max_hold is not in force: {cause}"));
        }
        Ok(())
    }

    /// Takes the agent file at `path` as ours, and gives it, unless it is another agent's.
    fn adopt_agent_file(
        &mut self,
        path: &Path,
        is_main: bool,
        is_trusted: bool,
    ) -> io::Result<Option<Arc<File>>> {
        let mut index = self.track(path, path, FileRole::AgentFile)?;
        let found = &mut self.files.all[index];
        let was_adopted = found.is_adopted;
        found.is_trusted = is_trusted;
        found.adopt();
        let status = agent_file::read::<serde_json::Value>(&found.file).unwrap_or_default();
        if !found.is_adopted && sys::is_write_locked(&found.file, ALIVE_BYTE) {
            let pid = status["pid"].as_u64().map(|pid| format!(" (pid {pid})")).unwrap_or_default();
            let advice = "this second agent counts nothing until that one ends";
            self.condition.other_agent =
                Some(format!("another agent{pid} has {}; {advice}", path.display()));
            return Ok(None);
        }
        let status: LockStatus = serde_json::from_value(status).unwrap_or_default();
        if status.moved_to.is_some() && is_trusted {
            found.file.set_len(0).ok();
        } else if is_main && is_trusted && !was_adopted {
            self.inherited.push(status);
        }
        if !found.is_adopted {
            // A user's read lock is in the way, and would make the agent seem not to run.
            found.is_adopted = true;
            index = self.replace_agent_file(path)?;
            self.files.all[index].is_trusted = is_trusted;
        }
        Ok(Some(self.files.all[index].file.clone()))
    }

    /// Gives the index of the new agent file.
    fn replace_agent_file(&mut self, path: &Path) -> io::Result<usize> {
        let old = Inode::at(path).and_then(|inode| self.files.position(inode));
        let successor = Successor::create(path)?;
        let index = self.track_successor(path, FileRole::AgentFile)?;
        self.files.all[index].adopt();
        successor.put_in_place()?;
        old.inspect(|&old| self.files.all[old].is_current = false);
        Ok(index)
    }

    /// Watches the files that a revocation is about to put in place. The agent file comes last,
    /// since `hwperf unlock` goes on once that is adopted.
    fn adopt_successors(&mut self, lockfile: &Path, owner: u32) {
        let agent_path = agent_file_path(lockfile);
        // In a sticky directory any user can make a draft.
        let is_trusted = |path: &Path| trust::check(&Successor::draft_path(path)).is_ok();
        if !is_trusted(&agent_path) {
            return;
        }
        if is_trusted(lockfile)
            && let Ok(index) = self.track_successor(lockfile, FileRole::Lockfile)
            && let Some(group) = self.policy.group()
            && let draft @ WatchedFile { grant: None, .. } = &mut self.files.all[index]
        {
            draft.grant = access::grant_to(group, &draft.file, owner).ok();
        }
        if let Ok(index) = self.track_successor(&agent_path, FileRole::AgentFile) {
            self.files.all[index].adopt();
        }
    }

    fn track_successor(&mut self, path: &Path, role: FileRole) -> io::Result<usize> {
        self.track(&Successor::draft_path(path), path, role)
    }

    /// Watches the file that is at `found_at` and belongs at `path`, and gives its index. The
    /// agent makes a file that is missing from its own place, but never a missing draft.
    fn track(&mut self, found_at: &Path, path: &Path, role: FileRole) -> io::Result<usize> {
        let index = match Inode::at(found_at).and_then(|inode| self.files.position(inode)) {
            Some(index) => index,
            None => self
                .open(found_at, role, found_at == path && self.owner.is_some())
                .and_then(|file| self.files.add(file, path, role))
                .map_err(with_path(found_at))?,
        };
        self.files.all[index].is_current = true;
        Ok(index)
    }

    fn open(&self, path: &Path, role: FileRole, may_create: bool) -> io::Result<File> {
        let is_lockfile = role == FileRole::Lockfile;
        let create = if may_create { libc::O_CREAT } else { 0 };
        let is_private = is_lockfile && self.policy.group().is_some();
        let mode = if is_private { access::FOR_GROUP } else { access::FOR_ANYBODY };
        let mut options = OpenOptions::new();
        options.read(true).write(!is_lockfile).mode(mode);
        open_regular(&mut options, create | libc::O_NOFOLLOW, path)
    }

    /// Puts new agent files in the place of these, so that users' locks on them mean nothing.
    pub fn replace_agent_files(&mut self, inodes: &[Inode]) {
        for lockfile in &self.policy.clone().paths {
            let path = resolved_agent_file_path(lockfile);
            let inode = Inode::at(&path).filter(|inode| inodes.contains(inode));
            let index = inode.and_then(|inode| self.files.position(inode));
            if index.is_some_and(|index| self.files.all[index].is_adopted) {
                self.replace_agent_file(&path).ok();
            }
        }
        self.reconcile();
    }

    /// Puts new files in the place of all current ones, and revokes the holds on the old ones. A
    /// file that cannot be replaced gives an error, and does not spare the rest.
    pub fn revoke(&mut self, notice: RevocationNotice) -> (Revoked, Option<io::Error>) {
        let mut outcome = Ok(());
        for path in &self.policy.clone().paths {
            let revoked = Revocation::prepare(path).and_then(|revocation| {
                self.reconcile();
                revocation.commit(&notice)
            });
            outcome = outcome.and(revoked);
        }
        self.reconcile();
        (self.tell_holders(notice, |_| true), outcome.err())
    }

    /// Every notice in a watched lockfile, with that file's inode.
    pub fn read_notices(&self) -> Vec<(Inode, RevocationNotice)> {
        let notices_in = |file: &WatchedFile| {
            let inode = file.target.inode;
            RevocationNotice::all_in(&file.file).into_iter().map(move |notice| (inode, notice))
        };
        self.files.all.iter().filter(|file| file.is_lockfile()).flat_map(notices_in).collect()
    }

    /// The revocations among `notices` that `hwperf unlock` or another agent has posted since the
    /// last call. Each also concerns the lockfiles that were replaced before the one with the notice.
    pub fn new_revocations(&mut self, notices: Vec<(Inode, RevocationNotice)>) -> Vec<Revoked> {
        let mut revocations = Vec::new();
        for (inode, notice) in notices {
            let is_new = self.files.position(inode).is_some_and(|index| {
                let file = &self.files.all[index];
                !file.is_current && notice.revoked.without(file.noticed).any()
            });
            if is_new {
                let is_concerned =
                    |file: &WatchedFile| file.was_obsolete || file.target.inode == inode;
                revocations.push(self.tell_holders(notice, is_concerned));
            }
        }
        revocations
    }

    /// Posts a notice in the lockfiles that it concerns, among those that are no longer current.
    /// One that has only left the config first loses its name to a new file, since a notice must
    /// never reach those who open the file later.
    fn tell_holders(
        &mut self,
        notice: RevocationNotice,
        is_concerned: impl Fn(&WatchedFile) -> bool,
    ) -> Revoked {
        let mut lockfiles = Vec::new();
        let obsolete = self.files.all.iter_mut().filter(|f| f.is_lockfile() && !f.is_current);
        for file in obsolete.filter(|file| is_concerned(file)) {
            lockfiles.push(file.target.inode);
            file.noticed = file.noticed.union(notice.revoked);
            if self.owner.is_none() {
                continue;
            }
            if file.file.metadata().is_ok_and(|status| status.nlink() == 1 && status.len() == 0)
                && let Ok(path) = fs::read_link(own_link(&file.file))
            {
                Successor::create(&path).and_then(|successor| successor.put_in_place()).ok();
            }
            notice.post(&file.file).ok();
        }
        Revoked { notice, lockfiles }
    }

    pub fn close(&mut self, inodes: &[Inode]) {
        self.point_to_main_lockfile();
        self.files.close(inodes);
    }

    /// Leaves a pointer in each agent file of ours that is no longer current.
    fn point_to_main_lockfile(&self) {
        let Some(main) = self.policy.paths.first() else { return };
        let main_agent_file = Inode::at(&agent_file_path(main));
        for file in self.files.all.iter().filter(|file| !file.is_current) {
            if file.is_adopted && file.is_trusted && Some(file.target.inode) != main_agent_file {
                agent_file::point_to(&file.file, main).ok();
            }
        }
    }
}
