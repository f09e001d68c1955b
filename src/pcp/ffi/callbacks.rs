//! libpcp_pmda's callbacks. The library calls them one at a time, on the thread of its main
//! loop, with pointers that are valid for the call; every `unsafe` block here rests on that.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::profile::InstanceProfile;
use super::reply::{Reply, type_code};
use super::{c_alloc, c_slice, sys};
use crate::metric::{Indom, Instance, Metric, MetricId, Provider, Semantics, Type, Values};
use crate::text::printable;

const NO_INDOM: sys::pmInDom = u32::MAX;
const NO_INSTANCE: c_int = -1;
/// Where the domain starts, in a PMID and in an instance domain.
const DOMAIN_SHIFT: u32 = 22;

/// What pmcd itself says when an agent is reinstalled, and the only way to have pmlogger write a
/// mark. From PCP 7.1.1 pmcd does not pass it on.
const PMCD_ADD_AGENT: c_int = 1;

struct RequestState {
    provider: Box<dyn Provider>,
    /// The domain, where PMIDs and instance domains keep it.
    domain_bits: u32,
    /// `PMCD_*_CHANGE` flags for the next fetch to carry.
    changes: c_int,
    values: Values,
    reply: Reply,
    /// The library borrows help text, so the last one is kept here.
    text: CString,
}

/// A count or 0, or else a PCP error code.
type PcpStatus = Result<c_int, c_int>;

thread_local! {
    static SERVER: RefCell<Option<RequestState>> = const { RefCell::new(None) };
}

pub fn answer_from(provider: Box<dyn Provider>, domain: u32) {
    SERVER.set(Some(RequestState {
        provider,
        domain_bits: domain << DOMAIN_SHIFT,
        // Clients may remember an earlier agent, with another config.
        changes: sys::PMCD_NAMES_CHANGE,
        values: Values::default(),
        reply: Reply::default(),
        text: CString::default(),
    }));
}

/// # Safety
/// `dispatch` has been set up for interface 7.
pub unsafe fn install(dispatch: *mut sys::pmdaInterface) {
    // SAFETY: as the caller promises.
    unsafe {
        let table = &mut (*dispatch).version.seven;
        table.fetch = Some(fetch);
        table.desc = Some(describe);
        table.instance = Some(instance);
        table.text = Some(text);
        table.store = Some(refuse_store);
        table.pmid = Some(look_up_name);
        table.name = Some(look_up_id);
        table.children = Some(children);
        table.label = Some(label);
        table.attribute = Some(attribute);
        sys::pmdaSetCommFlags(dispatch, sys::PMDA_FLAG_AUTHORIZE);
        sys::pmdaSetResultCallBack(dispatch, Some(result_sent));
        sys::pmdaSetEndContextCallBack(dispatch, Some(client_closed));
    }
}

/// Runs one request. A panic becomes an error, and never crosses into C.
fn answer(request: impl FnOnce(&mut RequestState) -> PcpStatus) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        SERVER.with_borrow_mut(|server| {
            let server = server.as_mut().ok_or(sys::PM_ERR_GENERIC)?;
            let changes = server.provider.refresh();
            server.changes |= c_int::from(changes.names) * sys::PMCD_NAMES_CHANGE;
            server.changes |= c_int::from(changes.labels) * sys::PMCD_LABEL_CHANGE;
            server.changes |= c_int::from(changes.gap_ended) * PMCD_ADD_AGENT;
            request(server)
        })
    }));
    match outcome {
        Ok(Ok(status) | Err(status)) => status,
        Err(_) => sys::PM_ERR_GENERIC,
    }
}

impl RequestState {
    fn metric(&self, pmid: sys::pmID) -> Result<&Metric, c_int> {
        let entry = self.provider.catalog().get(MetricId::from_bits(pmid));
        entry.map(|entry| &entry.metric).ok_or(sys::PM_ERR_PMID)
    }

    fn instances(&self, client: c_int, indom: sys::pmInDom) -> Result<Vec<Instance>, c_int> {
        self.provider
            .instances_for(client, Indom(indom ^ self.domain_bits))
            .ok_or(sys::PM_ERR_INDOM)
    }

    fn indom_of(&self, metric: &Metric) -> sys::pmInDom {
        metric.indom.map_or(NO_INDOM, |indom| self.domain_bits | indom.0)
    }

    fn add_to_reply(&mut self, pmid: sys::pmID, profile: &mut InstanceProfile) {
        if self.reply.repeat(pmid) {
            return;
        }
        // A metric that has left the config is no value to the loggers that still ask.
        let Some(entry) = self.provider.catalog().get(MetricId::from_bits(pmid)) else {
            return self.reply.add(pmid, Type::U32, [].iter());
        };
        self.values.clear();
        self.provider.read(entry, &mut self.values);
        let (ty, values) = (entry.metric.ty, self.values.iter());
        match entry.metric.indom.and_then(|indom| profile.filter(self.domain_bits | indom.0)) {
            Some(filter) => self.reply.add(pmid, ty, values.filter(|(id, _)| filter.includes(*id))),
            None => self.reply.add(pmid, ty, values),
        }
    }
}

unsafe extern "C" fn fetch(
    count: c_int,
    pmids: *mut sys::pmID,
    result: *mut *mut sys::hwperf_result,
    ext: *mut sys::pmdaExt,
) -> c_int {
    // SAFETY: see the top of the file.
    let (pmids, ext, result) = unsafe { (c_slice(pmids, count), &*ext, &mut *result) };
    // SAFETY: the library keeps the profile until it is sent the next one.
    let mut profile = unsafe { InstanceProfile::new(ext.e_prof) };
    answer(|server| {
        server.provider.begin_fetch(Some(ext.e_context));
        server.reply.clear();
        for &pmid in pmids {
            server.add_to_reply(pmid, &mut profile);
            if server.reply.is_too_large() {
                break;
            }
        }
        server.provider.end_fetch();
        if server.reply.is_too_large() {
            server.reply.shrink();
            return Err(sys::PM_ERR_TOOBIG);
        }
        *result = server.reply.finish(std::mem::take(&mut server.changes));
        Ok(0)
    })
}

/// Stands for the library's freeing of a result, whose buffers are ours.
unsafe extern "C" fn result_sent(_: *mut sys::hwperf_result) {
    SERVER.with_borrow_mut(|server| server.as_mut().map(|server| server.reply.shrink()));
}

unsafe extern "C" fn refuse_store(_: *mut sys::hwperf_result, _: *mut sys::pmdaExt) -> c_int {
    sys::PM_ERR_PERMISSION
}

/// pmcd has a client's uid and pid from the kernel, on its Unix socket, or the uid from SASL.
unsafe extern "C" fn attribute(
    client: c_int,
    key: c_int,
    value: *const c_char,
    length: c_int,
    _: *mut sys::pmdaExt,
) -> c_int {
    // SAFETY: see the top of the file.
    let value = unsafe { c_slice(value.cast::<u8>(), length) };
    let id =
        CStr::from_bytes_until_nul(value).ok().and_then(|text| text.to_str().ok()?.parse().ok());
    answer(|server| {
        match (key, id) {
            (sys::PMDA_ATTR_USERID, Some(uid)) => server.provider.client_has_user(client, uid),
            (sys::PMDA_ATTR_PROCESSID, Some(pid)) => server.provider.client_has_pid(client, pid),
            _ => {}
        }
        Ok(0)
    })
}

unsafe extern "C" fn client_closed(client: c_int) {
    answer(|server| {
        server.provider.client_closed(client);
        Ok(0)
    });
}

unsafe extern "C" fn describe(pmid: u32, out: *mut sys::pmDesc, _: *mut sys::pmdaExt) -> c_int {
    answer(|server| {
        let metric = server.metric(pmid)?;
        let sem = match metric.semantics {
            Semantics::Counter => sys::PM_SEM_COUNTER,
            Semantics::Instant => sys::PM_SEM_INSTANT,
            Semantics::Discrete => sys::PM_SEM_DISCRETE,
        };
        let (type_, indom) = (type_code(metric.ty), server.indom_of(metric));
        // SAFETY: pmUnits is one word of bit fields, some of which older headers do not name.
        unsafe {
            let units = std::mem::transmute::<u32, sys::pmUnits>(metric.unit.word());
            out.write(sys::pmDesc { pmid, type_, indom, sem, units });
        }
        Ok(0)
    })
}

unsafe extern "C" fn instance(
    indom: sys::pmInDom,
    id: c_int,
    name: *mut c_char,
    out: *mut *mut sys::pmInResult,
    ext: *mut sys::pmdaExt,
) -> c_int {
    // SAFETY: see the top of the file.
    let (name, out, client) =
        unsafe { (name.as_ref().map(|_| CStr::from_ptr(name)), &mut *out, (*ext).e_context) };
    answer(|server| {
        let all = server.instances(client, indom)?;
        let all: Vec<_> = all.iter().map(|i| (i.id as c_int, printable(&i.name))).collect();
        let found = match name.map(CStr::to_string_lossy) {
            // PCP lets a name be cut short at its first space.
            Some(name) => all.iter().find(|i| i.1 == name || i.1.split(' ').next() == Some(&name)),
            None if id != NO_INSTANCE => all.iter().find(|i| i.0 == id),
            None => {
                *out = c_alloc::instances(indom, &all);
                return Ok(0);
            }
        };
        *out = c_alloc::instances(indom, std::slice::from_ref(found.ok_or(sys::PM_ERR_INST)?));
        Ok(0)
    })
}

unsafe extern "C" fn text(
    ident: c_int,
    kind: c_int,
    out: *mut *mut c_char,
    _: *mut sys::pmdaExt,
) -> c_int {
    answer(|server| {
        if kind & sys::PM_TEXT_PMID == 0 {
            return Err(sys::PM_ERR_TEXT);
        }
        let metric = server.metric(ident as u32)?;
        let text = match kind & sys::PM_TEXT_ONELINE {
            0 => crate::pcp::files::wrapped(&metric.long_help()),
            _ => printable(&metric.summary).into_owned(),
        };
        server.text = CString::new(text).or(Err(sys::PM_ERR_TEXT))?;
        // SAFETY: see the top of the file. The library only reads the text.
        unsafe { out.write(server.text.as_ptr().cast_mut()) };
        Ok(0)
    })
}

unsafe extern "C" fn look_up_name(
    name: *const c_char,
    out: *mut u32,
    _: *mut sys::pmdaExt,
) -> c_int {
    // SAFETY: see the top of the file.
    let (name, out) = unsafe { (CStr::from_ptr(name).to_string_lossy(), &mut *out) };
    answer(|server| {
        let catalog = server.provider.catalog();
        let missing = || catalog.subtree(&name).map_or(sys::PM_ERR_NAME, |_| sys::PM_ERR_NONLEAF);
        *out = server.domain_bits | catalog.named(&name).ok_or_else(missing)?.metric.id.bits();
        Ok(0)
    })
}

unsafe extern "C" fn look_up_id(
    pmid: sys::pmID,
    out: *mut *mut *mut c_char,
    _: *mut sys::pmdaExt,
) -> c_int {
    answer(|server| {
        let names = c_alloc::names(&[&server.metric(pmid)?.name]);
        // SAFETY: see the top of the file.
        unsafe { out.write(names) };
        Ok(1)
    })
}

unsafe extern "C" fn children(
    name: *const c_char,
    all_leaves: c_int,
    names_out: *mut *mut *mut c_char,
    statuses_out: *mut *mut c_int,
    _: *mut sys::pmdaExt,
) -> c_int {
    // SAFETY: see the top of the file.
    let name = unsafe { CStr::from_ptr(name).to_string_lossy() };
    answer(|server| {
        let catalog = server.provider.catalog();
        let found = if all_leaves != 0 {
            let leaves = catalog.subtree(&name).ok_or(sys::PM_ERR_NAME)?.iter();
            leaves.map(|entry| (&*entry.metric.name, Some(&entry.metric))).collect()
        } else {
            catalog.children(&name).ok_or(sys::PM_ERR_NAME)?
        };
        let status =
            |leaf: Option<_>| leaf.map_or(sys::PMNS_NONLEAF_STATUS, |_| sys::PMNS_LEAF_STATUS);
        let (names, statuses): (Vec<_>, Vec<_>) =
            found.into_iter().map(|(name, leaf)| (name, status(leaf))).unzip();
        // SAFETY: see the top of the file.
        unsafe {
            names_out.write(c_alloc::names(&names));
            statuses_out.write(c_alloc::array(&statuses));
        }
        Ok(names.len() as c_int)
    })
}

unsafe extern "C" fn label(
    ident: c_int,
    level: c_int,
    out: *mut *mut sys::pmLabelSet,
    ext: *mut sys::pmdaExt,
) -> c_int {
    // SAFETY: see the top of the file.
    let (out, client) = unsafe { (&mut *out, (*ext).e_context) };
    answer(|server| match level & !(sys::PM_LABEL_COMPOUND | sys::PM_LABEL_OPTIONAL) {
        sys::PM_LABEL_ITEM => {
            // pmlogger gives up on all labels at an error, and asks about removed metrics too.
            let Ok(metric) = server.metric(ident as u32) else { return Ok(0) };
            let mut labels = metric.labels.clone();
            labels.extend(metric.unit.label().map(|unit| ("units".into(), unit.into())));
            if labels.is_empty() {
                return Ok(0);
            }
            *out = c_alloc::label_sets(sys::PM_LABEL_ITEM, &[(Values::SINGULAR, &labels)]);
            Ok(1)
        }
        sys::PM_LABEL_INSTANCES => {
            let mut instances = server.instances(client, ident as u32).unwrap_or_default();
            // pmproxy would put the name itself in this label, escaped as Prometheus forbids.
            for instance in instances.iter_mut().filter(|instance| !instance.name.is_ascii()) {
                instance.labels.push(("instname".into(), instance.name.clone().into()));
            }
            let sets: Vec<_> = instances.iter().map(|i| (i.id, &i.labels)).collect();
            *out = c_alloc::label_sets(sys::PM_LABEL_INSTANCES, &sets);
            Ok(sets.len() as c_int)
        }
        // SAFETY: these are the library's own arguments, passed on to its default.
        _ => Ok(unsafe { sys::pmdaLabel(ident, level, out, ext) }),
    })
}
