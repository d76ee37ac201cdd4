package criu

import (
	"testing"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
)

func TestARestoreTakesTheReplacementsLabels(t *testing.T) {
	const process, files = "system_u:system_r:container_t:s0:c3,c4", "system_u:object_r:container_file_t:s0:c3,c4"
	assert.Empty(t, labelOptions(&specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}}))
	spec := &specs.Spec{Process: &specs.Process{SelinuxLabel: process}, Linux: &specs.Linux{MountLabel: files}}
	assert.Equal(t, []string{`lsm-profile "selinux:` + process + `"`, `lsm-mount-context "` + files + `"`}, labelOptions(spec))

	descriptor := func(label *string) *fdinfo.FdinfoEntry {
		return &fdinfo.FdinfoEntry{Id: new(uint32), Flags: new(uint32), Type: new(fdinfo.FdTypes), Fd: new(uint32), XattrSecuritySelinux: label}
	}
	dir := image.Dir(t.TempDir())
	require.NoError(t, image.Write(dir.File("fdinfo-2"), image.Header{}, []*fdinfo.FdinfoEntry{descriptor(nil), descriptor(new("system_u:system_r:container_t:s0:c1,c2"))}))
	require.NoError(t, fixups.RelabelSockets(dir, spec))
	descriptors, err := image.Entries[fdinfo.FdinfoEntry](dir.File("fdinfo-2"))
	require.NoError(t, err)
	assert.Nil(t, descriptors[0].XattrSecuritySelinux)
	assert.Equal(t, process, descriptors[1].GetXattrSecuritySelinux())
}
