# Run by packaging/build, which supplies the programs and the macros repo and hwperf_*.
%global debug_package %{nil}
%global _build_id_links none
%global home /usr/libexec/pcp/pmdas/hwperf

Name:           hwperf
Version:        %{hwperf_version}
Release:        %{hwperf_release}
Summary:        Performance Co-Pilot agent for CPU and GPU hardware counters
License:        Apache-2.0
Requires:       pcp >= 5.0
Requires:       diffutils
Requires:       findutils
Requires(preun): pcp
# Install loads the SELinux module, which adds to PCP's, and Remove takes it out.
Requires:       ((pcp-selinux and policycoreutils) if selinux-policy-targeted)
Recommends:     libpfm
Suggests:       perf

%description
Serves core and uncore perf counters, NVIDIA DCGM fields and Jetson GPU load
through pmcd, and releases the counters while a user's job holds its lock.
Comes with pmlogger groups, derived metrics, views and pmie rules.

%install
"$HWPERF_STAGE" %{buildroot} %{home} /usr/lib64
chmod 755 %{buildroot}/usr/lib64/libhwperf_cuda.so
strip %{buildroot}/usr/bin/hwperf %{buildroot}%{home}/pmdahwperf
install -m 644 -t %{buildroot}/etc/pcp/hwperf %{buildroot}%{home}/shipped/config/hwperf.toml
install -D -m 644 -t %{buildroot}/usr/share/licenses/hwperf "%{repo}/LICENSE"

%pre -f "%{hwperf_before_install}"

%posttrans -f "%{repo}/packaging/scripts/after-install"

%preun -f "%{repo}/packaging/scripts/before-remove"

%files
%defattr(-,root,root)
%dir /etc/pcp/hwperf
%config(noreplace) /etc/pcp/hwperf/hwperf.toml
%doc /usr/share/doc/hwperf
%license /usr/share/licenses/hwperf
%{home}
/usr/bin/hwperf
/usr/include/hwperf_cuda.h
/usr/lib/systemd/system/hwperf-rankings.*
/usr/lib64/libhwperf_cuda.so
/usr/share/bash-completion/completions/hwperf
/usr/share/fish/vendor_completions.d/hwperf.fish
/usr/share/man/man?/*
/usr/share/zsh/site-functions/_hwperf
/var/lib/pcp/pmdas/hwperf
