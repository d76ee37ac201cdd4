package preflight

import (
	"os"
	"os/exec"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/internal/errclass"
)

func TestADescriptorOutsideTheAllowListIsRefusedWithItsProcess(t *testing.T) {
	for name, test := range map[string]struct {
		open func() (int, error)
		want errclass.Class
	}{
		"eventfd":      {open: func() (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC) }},
		"UDP socket":   {open: func() (int, error) { return unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0) }},
		"mount set-up": {func() (int, error) { return unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC) }, errclass.UnsupportedFile},
		"null device":  {open: func() (int, error) { return unix.Open("/dev/null", unix.O_WRONLY|unix.O_CLOEXEC, 0) }},
	} {
		t.Run(name, func(t *testing.T) {
			fd, err := test.open()
			require.NoError(t, err)
			holder := exec.CommandContext(t.Context(), "sleep", "999")
			holder.ExtraFiles = []*os.File{os.NewFile(uintptr(fd), name)}
			require.NoError(t, holder.Start())
			var findings Findings
			common, _ := newCommons(&findings, checkpoint.Pod{}) // It has no shim.
			c := &container{commons: common, name: "main", spec: &specs.Spec{}, processes: map[int]process{}, pipes: map[uint64]bool{}}
			p, _, err := c.openProcess(holder.Process.Pid)
			require.NoError(t, err)

			require.NoError(t, c.inspectDescriptor(descriptor{p, 3}))
			require.NoError(t, c.inspectHolding(descriptor{p, 3}))

			if test.want == "" {
				assert.Empty(t, findings.Problems)
				return
			}
			require.Len(t, findings.Problems, 1)
			assert.Equal(t, test.want, findings.Problems[0].Class)
			assert.Contains(t, findings.Problems[0].Message, `"sleep"`)
		})
	}
}
