package node

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"

	gocriu "github.com/checkpoint-restore/go-criu/v7"
	"github.com/cilium/ebpf"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/proc/freezer"
)

// minimumCRIU is 4.2, the first that dumps TCP sockets on current kernels.
const minimumCRIU = 40200

// x86Instructions picks out the CPU flags that a program may have chosen code by.
// Most flags describe the hypervisor, power management or errata, and differ
// between machines that run the same programs.
var x86Instructions = regexp.MustCompile(`^(sse.*|ssse3|pni|avx.*|amx.*|apx.*|fma.*|bmi.|sha.*|xsave(|opt|c)|movdir.*|3dnow.*|` +
	`abm|adx|aes|vaes|v?pclmulqdq|gfni|popcnt|movbe|f16c|cx16|lahf_lm|rdrand|rdseed|rdpid|rdtscp|rtm|hle|xop|` +
	`fsgsbase|ospke|clflushopt|clwb|serialize|waitpkg)$`)

// Describe fills in what decides whether a pod can move here. What it could
// learn is filled in even if it returns an error.
func Describe(status *v1alpha1.MigrationNodeStatus) error {
	var system unix.Utsname
	if err := unix.Uname(&system); err != nil {
		return err
	}
	status.Architecture = runtime.GOARCH
	status.KernelVersion = unix.ByteSliceToString(system.Release[:])
	status.PageSize = int32(os.Getpagesize())
	status.CgroupVersion = 1
	if freezer.Unified() {
		status.CgroupVersion = 2
	}
	status.SecurityModule = securityModule()
	describeRegisters(status)
	possible, err := ebpf.PossibleCPU()
	if err != nil {
		return fmt.Errorf("count the CPUs: %w", err)
	}
	status.PossibleCPUs = int32(possible)

	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	cpus, err := proc.CPUInfo()
	if err != nil {
		return err
	}
	status.CPUFeatures = slices.DeleteFunc(slices.Sorted(slices.Values(cpus[0].Flags)), func(flag string) bool {
		return runtime.GOARCH == "amd64" && !x86Instructions.MatchString(flag)
	})

	version, err := gocriu.MakeCriu().GetCriuVersion()
	if err != nil {
		return fmt.Errorf("run criu: %w", err)
	}
	status.CRIUVersion = fmt.Sprintf("%d.%d.%d", version/10000, version/100%100, version%100)
	if version < minimumCRIU {
		return fmt.Errorf("CRIU %s is too old; install 4.2 or newer", status.CRIUVersion)
	}
	return nil
}

// securityModule looks where CRIU does.
func securityModule() v1alpha1.SecurityModule {
	if _, err := os.Stat("/sys/kernel/security/apparmor"); err == nil {
		return v1alpha1.SecurityModuleAppArmor
	}
	// Without a policy the label is one word.
	if label, _ := os.ReadFile("/proc/self/attr/current"); strings.Count(string(label), ":") >= 3 {
		return v1alpha1.SecurityModuleSELinux
	}
	return v1alpha1.SecurityModuleNone
}
