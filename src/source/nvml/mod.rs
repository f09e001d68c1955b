//! NVML, loaded at run time. Any call may block, so it belongs on a worker.

pub mod constants;
pub mod ffi;

use std::sync::Arc;

use ffi::{Api, NvmlHandle};
pub use ffi::{Error, ProcessSample, UNSUPPORTED};

pub use crate::os::library::LoadError;
use crate::os::library::{Len, c_text};

pub const DEFAULT_LIBRARY: &str = "libnvidia-ml.so.1";

pub type Result<T> = std::result::Result<T, Error>;

/// An initialised NVML. It is shut down when its last clone and its last [`Device`] are gone.
#[derive(Clone)]
pub struct Nvml(Arc<NvmlInstance>);

struct NvmlInstance(Api);

impl Drop for NvmlInstance {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

impl Nvml {
    /// `library` is a path or a name to search for. `Missing` also stands for a missing driver.
    pub fn open(library: &str) -> std::result::Result<Self, LoadError> {
        let api = Api::load(library)?;
        api.init().map_err(|error| match error.code {
            constants::NVML_ERROR_DRIVER_NOT_LOADED => {
                LoadError::Missing("the NVIDIA driver".into())
            }
            _ => LoadError::Unusable(error.to_string()),
        })?;
        Ok(Self(Arc::new(NvmlInstance(api))))
    }

    pub fn device_count(&self) -> Result<u32> {
        fill(|count| self.api().device_count(count))
    }

    pub fn device(&self, index: u32) -> Result<Device> {
        let handle = fill(|handle| self.api().device(index, handle))?;
        Ok(Device { nvml: self.clone(), handle })
    }

    /// The GPUs that can be opened.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        (0..self.device_count().unwrap_or(0)).flat_map(|index| self.device(index))
    }

    pub(super) fn api(&self) -> &Api {
        &self.0.0
    }
}

/// A GPU, or a MIG compute instance.
#[derive(Clone)]
pub struct Device {
    nvml: Nvml,
    pub(super) handle: NvmlHandle,
}

/// In percent.
#[derive(Clone, Copy, Debug)]
pub struct Utilization {
    pub gpu: u32,
    pub memory: u32,
}

/// One of the driver's windows of utilisation, stamped at its end in microseconds of the GPU's clock.
#[derive(Clone, Copy, Debug)]
pub struct UtilizationSample {
    pub stamp: i64,
    pub percent: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct GpuProcess {
    pub pid: u32,
    /// In bytes.
    pub memory: Option<u64>,
    /// The ids of its MIG GPU instance and compute instance.
    pub mig: Option<(u32, u32)>,
}

impl Device {
    pub fn name(&self) -> Result<String> {
        text(|text, length| self.api().name(self.handle, text, length))
    }

    pub fn uuid(&self) -> Result<String> {
        text(|text, length| self.api().uuid(self.handle, text, length))
    }

    pub fn utilization(&self) -> Result<Utilization> {
        let [gpu, memory] = fill(|rates| self.api().utilization(self.handle, rates))?;
        Ok(Utilization { gpu, memory })
    }

    /// Whether the driver refuses the GPU until it is reset. A GPU in MIG mode has no utilisation,
    /// so its temperature is asked for too.
    pub fn needs_reset(&self) -> bool {
        let sensor = constants::NVML_TEMPERATURE_GPU;
        self.utilization().is_err_and(Error::needs_reset)
            || self.api().temperature(self.handle, sensor, &mut 0).is_err_and(Error::needs_reset)
    }

    /// The whole ring of an `nvmlSamplingType_t`, the oldest first.
    pub fn load_samples(&self, kind: u32) -> Result<Vec<UtilizationSample>> {
        let mut list = [ffi::RingSample::default(); ffi::MAX_LOAD_SAMPLES];
        let (mut count, mut value_kind) = (Len::FULL, 0);
        match self.api().ring(self.handle, kind, 0, &mut value_kind, &mut count, &mut list) {
            Err(error) if error.code == constants::NVML_ERROR_NOT_FOUND => return Ok(Vec::new()),
            Ok(()) if value_kind != constants::NVML_VALUE_TYPE_UNSIGNED_INT => Err(UNSUPPORTED),
            outcome => outcome,
        }?;
        let taken = list[..count.get()].iter().filter(|sample| sample.timestamp != 0);
        Ok(taken
            .map(|s| UtilizationSample { stamp: s.timestamp as i64, percent: s.value })
            .collect())
    }

    /// The compute, graphics and MPS processes, each once, by pid.
    pub fn processes(&self) -> Result<Vec<GpuProcess>> {
        let mut list = [ffi::ProcessInfo::default(); ffi::MAX_PROCESSES];
        let mut processes = Vec::new();
        // Driver 470 lacks version 3, and 535.43 to 535.98 gave it larger records.
        let calls = [
            [Api::compute_processes, Api::compute_processes_v3],
            [Api::graphics_processes, Api::graphics_processes_v3],
            [Api::mps_processes, Api::mps_processes_v3],
        ];
        for (index, [second, third]) in calls.into_iter().enumerate() {
            let mut count = Len::FULL;
            let mut outcome = second(self.api(), self.handle, &mut count, &mut list);
            if outcome.is_err_and(Error::is_withdrawn) {
                outcome = third(self.api(), self.handle, &mut count, &mut list);
            }
            match outcome {
                Err(error) if index > 0 && error.is_unsupported() => continue,
                outcome => outcome?,
            }
            processes.extend(list[..count.get()].iter().map(|info| {
                GpuProcess {
                    pid: info.pid,
                    memory: (info.memory != u64::MAX).then_some(info.memory),
                    mig: (info.gpu_instance != u32::MAX)
                        .then_some((info.gpu_instance, info.compute_instance)),
                }
            }));
        }
        processes.sort_by_key(|process| process.pid);
        processes.dedup_by_key(|process| process.pid);
        Ok(processes)
    }

    /// The samples after `since`, in microseconds of the GPU's clock. An idle process has none.
    pub fn process_samples(&self, since: u64) -> Result<Vec<ProcessSample>> {
        let mut list = [ProcessSample::default(); ffi::MAX_PROCESS_SAMPLES];
        let mut count = Len::FULL;
        match self.api().process_samples(self.handle, &mut list, &mut count, since) {
            Err(error) if error.code == constants::NVML_ERROR_NOT_FOUND => Ok(Vec::new()),
            outcome => outcome.map(|()| list[..count.get()].to_vec()),
        }
    }

    pub(super) fn mig_device(&self, index: u32) -> Result<Self> {
        let handle = fill(|mig| self.api().mig_device(self.handle, index, mig))?;
        Ok(Self { nvml: self.nvml.clone(), handle })
    }

    pub(super) fn api(&self) -> &Api {
        self.nvml.api()
    }
}

/// The result of a call that writes it through a reference.
pub(super) fn fill<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

pub(super) fn text(
    call: impl FnOnce(&mut ffi::TextBuffer, Len<{ ffi::TEXT }>) -> Result<()>,
) -> Result<String> {
    let mut buffer = [0; ffi::TEXT];
    call(&mut buffer, Len::FULL).map(|()| c_text(&buffer))
}
