package features

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/bundle"
)

func TestTheAnnotationNamesWhatIsTurnedOn(t *testing.T) {
	for list, want := range map[string][]Feature{"": all, "mptcp": all[1:], " pkeys, io_uring,pkeys,mptcp": all[3:]} {
		absent, err := Absent(map[string]string{Annotation: list})
		require.NoError(t, err)
		assert.Equal(t, want, absent, list)
	}
	for _, list := range []string{"true", "mptcp,", "mptcp io_uring"} {
		_, err := Absent(map[string]string{Annotation: list})
		assert.ErrorContains(t, err, `is not one of ["mptcp" "io_uring" "pkeys" "aio"`, list)
	}
}

func withhold(t *testing.T, enable string, linux specs.Linux, isSandbox bool) *specs.Linux {
	b := bundle.Bundle(t.TempDir())
	spec := &specs.Spec{Annotations: map[string]string{Annotation: enable}, Linux: &linux}
	data, err := json.Marshal(spec)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(b.File("config.json"), data, 0o600))
	require.NoError(t, Withhold(b, spec, isSandbox))
	spec, err = b.Spec()
	require.NoError(t, err)
	return spec.Linux
}

func TestAProfileOnlyGetsStricter(t *testing.T) {
	type rules = []specs.LinuxSyscall
	rule := func(action specs.LinuxSeccompAction, names ...string) specs.LinuxSyscall {
		return specs.LinuxSyscall{Names: names, Action: action}
	}
	const call = "io_uring_setup"
	refused := specs.LinuxSyscall{Names: []string{call}, Action: specs.ActErrno, ErrnoRet: new(uint(38))}
	for name, c := range map[string]struct {
		otherwise   specs.LinuxSeccompAction
		given, want rules
	}{
		"allowed by name":      {specs.ActKill, rules{rule(specs.ActAllow, "read", call)}, rules{rule(specs.ActAllow, "read"), refused}},
		"logged by default":    {specs.ActLog, nil, rules{refused}},
		"forbidden by name":    {specs.ActAllow, rules{rule(specs.ActKill, call)}, rules{rule(specs.ActKill, call)}},
		"forbidden by default": {specs.ActErrno, rules{rule(specs.ActAllow, "read")}, rules{rule(specs.ActAllow, "read")}},
	} {
		got := withhold(t, allBut(IOUring), specs.Linux{Seccomp: &specs.LinuxSeccomp{DefaultAction: c.otherwise, Syscalls: c.given}}, false)
		assert.Equal(t, &specs.LinuxSeccomp{DefaultAction: c.otherwise, Syscalls: c.want}, got.Seccomp, name)
	}
	assert.Equal(t, rules{refused}, withhold(t, allBut(IOUring), specs.Linux{}, false).Seccomp.Syscalls)
}

func TestWhatNeedsNothingIsLeftAlone(t *testing.T) {
	assert.Nil(t, withhold(t, allBut(MPTCP), specs.Linux{}, false).Seccomp)
	privileged := specs.Linux{Resources: &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}}}
	assert.Nil(t, withhold(t, "", privileged, false).Seccomp)
	assert.Empty(t, withhold(t, "", specs.Linux{}, true).Sysctl, "the node's own network")
}

func allBut(absent Feature) string {
	var names []string
	for _, feature := range all {
		if feature != absent {
			names = append(names, string(feature))
		}
	}
	return strings.Join(names, ",")
}

func TestACallKeepsItsOtherUses(t *testing.T) {
	const call = "arch_prctl"
	when := func(op specs.LinuxSeccompOperator) []specs.LinuxSeccompArg {
		return []specs.LinuxSeccompArg{{Value: requestStatePermission, Op: op}}
	}
	given := specs.Linux{Seccomp: &specs.LinuxSeccomp{DefaultAction: specs.ActKill, Syscalls: []specs.LinuxSyscall{{Names: []string{"read", call}, Action: specs.ActAllow}}}}
	assert.False(t, AMX.IsWithheldBy(&specs.Spec{Linux: &given}))
	assert.True(t, AIO.IsWithheldBy(&specs.Spec{Linux: &given}))

	got := withhold(t, allBut(AMX), given, false)
	assert.Equal(t, []specs.LinuxSyscall{
		{Names: []string{call}, Action: specs.ActAllow, Args: when(specs.OpNotEqual)},
		{Names: []string{"read"}, Action: specs.ActAllow},
		{Names: []string{call}, Action: specs.ActErrno, ErrnoRet: new(uint(95)), Args: when(specs.OpEqualTo)},
	}, got.Seccomp.Syscalls)
	assert.True(t, AMX.IsWithheldBy(&specs.Spec{Linux: got}))
}
