package features

import (
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
)

// refusal is the system call by which a program asks for a feature, and what a machine that lacks it answers.
type refusal struct {
	call  string
	errno unix.Errno
	// request is the first argument, if the call has other uses too.
	request *uint64
}

const requestStatePermission = 0x1023 // ARCH_REQ_XCOMP_PERM

var refusals = map[Feature][]refusal{
	IOUring:         {{"io_uring_setup", unix.ENOSYS, nil}},
	ProtectionKeys:  {{"pkey_alloc", unix.ENOSPC, nil}},
	AIO:             {{"io_setup", unix.ENOSYS, nil}},
	AMX:             {{"arch_prctl", unix.EOPNOTSUPP, new(uint64(requestStatePermission))}},
	Landlock:        {{"landlock_create_ruleset", unix.ENOSYS, nil}},
	Keyrings:        {{"add_key", unix.ENOSYS, nil}, {"request_key", unix.ENOSYS, nil}, {"keyctl", unix.ENOSYS, nil}},
	SyscallDispatch: {{"prctl", unix.EINVAL, new(uint64(unix.PR_SET_SYSCALL_USER_DISPATCH))}},
	Sealing:         {{"mseal", unix.ENOSYS, nil}},
}

// secondaryABIs must be in a filter, which kills a program of any ABI that it does not know.
var secondaryABIs = map[string][]specs.Arch{
	"amd64": {specs.ArchX86_64, specs.ArchX86, specs.ArchX32},
	"arm64": {specs.ArchAARCH64, specs.ArchARM},
	"s390x": {specs.ArchS390X, specs.ArchS390},
}

// Withhold edits the bundle of a sandbox or container before runc sees it. runc applies the result to every exec
// too, and CRIU carries it.
func Withhold(b bundle.Bundle, spec *specs.Spec, isSandbox bool) error {
	absent, err := Absent(spec.Annotations)
	switch {
	case err != nil:
		return fmt.Errorf("the pod's annotation %s is malformed: %w", Annotation, err)
	case spec.Linux == nil:
		return nil
	case isSandbox:
		if _, err := os.Stat("/proc/sys/net/mptcp/enabled"); err != nil || !slices.Contains(absent, MPTCP) || !hasOwnNetwork(spec) {
			return nil //nolint:nilerr // A kernel without the setting has no MPTCP.
		}
		// A sysctl in the pod's spec has the last word.
		sysctls := map[string]string{"net.mptcp.enabled": "0"}
		maps.Copy(sysctls, spec.Linux.Sysctl)
		return b.SetSysctls(sysctls)
	case isPrivileged(spec):
		// It cannot move, and under a filter it could not run CRIU itself.
		return nil
	}
	profile := spec.Linux.Seccomp
	for _, feature := range absent {
		for _, r := range refusals[feature] {
			profile = r.addTo(profile)
		}
	}
	if profile == nil {
		return nil
	}
	return b.SetSeccomp(profile)
}

// IsWithheldBy reports whether a container's seccomp profile lets none of the feature's calls through.
func (f Feature) IsWithheldBy(spec *specs.Spec) bool {
	profile := spec.Linux.Seccomp
	return profile != nil && len(refusals[f]) > 0 && !slices.ContainsFunc(refusals[f], func(r refusal) bool { return r.passes(profile) })
}

func hasOwnNetwork(spec *specs.Spec) bool {
	return slices.ContainsFunc(spec.Linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == specs.NetworkNamespace })
}

func isPrivileged(spec *specs.Spec) bool {
	return spec.Linux.Resources != nil && slices.ContainsFunc(spec.Linux.Resources.Devices, func(d specs.LinuxDeviceCgroup) bool {
		return d.Allow && d.Major == nil && (d.Type == "" || d.Type == "a")
	})
}

// addTo makes the call fail wherever the profile would let it through. What the profile forbids stays forbidden in
// the profile's own way. A nil profile is that of an unconfined container.
func (r refusal) addTo(profile *specs.LinuxSeccomp) *specs.LinuxSeccomp {
	if profile == nil {
		profile = &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Architectures: secondaryABIs[runtime.GOARCH]}
	}
	if !r.passes(profile) {
		return profile
	}
	var rules []specs.LinuxSyscall
	for _, rule := range profile.Syscalls {
		if r.mayMatch(rule) && permits(rule.Action) {
			// libseccomp lets a rule without conditions override those with one, so it gets the opposite condition.
			if r.request != nil {
				if len(rule.Args) > 0 {
					return profile // It takes only one condition for an argument.
				}
				others := rule
				others.Names, others.Args = []string{r.call}, r.condition(specs.OpNotEqual)
				rules = append(rules, others)
			}
			rule.Names = slices.DeleteFunc(slices.Clone(rule.Names), func(name string) bool { return name == r.call })
		}
		if len(rule.Names) > 0 {
			rules = append(rules, rule)
		}
	}
	profile.Syscalls = append(rules, specs.LinuxSyscall{Names: []string{r.call}, Action: specs.ActErrno, ErrnoRet: new(uint(r.errno)), Args: r.condition(specs.OpEqualTo)})
	return profile
}

func (r refusal) condition(operator specs.LinuxSeccompOperator) []specs.LinuxSeccompArg {
	if r.request == nil {
		return nil
	}
	return []specs.LinuxSeccompArg{{Value: *r.request, Op: operator}}
}

// passes reports whether the profile may let the call through.
func (r refusal) passes(profile *specs.LinuxSeccomp) bool {
	passes := permits(profile.DefaultAction)
	for _, rule := range profile.Syscalls {
		switch {
		case !r.mayMatch(rule):
		case permits(rule.Action):
			passes = true
		case len(rule.Args) == 0 || slices.Equal(rule.Args, r.condition(specs.OpEqualTo)):
			return false
		}
	}
	return passes
}

func (r refusal) mayMatch(rule specs.LinuxSyscall) bool {
	return slices.Contains(rule.Names, r.call) && !slices.ContainsFunc(rule.Args, func(arg specs.LinuxSeccompArg) bool {
		return r.request != nil && arg.Index == 0 && (arg.Op == specs.OpEqualTo && arg.Value != *r.request || arg.Op == specs.OpNotEqual && arg.Value == *r.request)
	})
}

func permits(action specs.LinuxSeccompAction) bool {
	return slices.Contains([]specs.LinuxSeccompAction{specs.ActAllow, specs.ActLog, specs.ActTrace, specs.ActNotify}, action)
}
