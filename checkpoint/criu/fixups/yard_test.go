package fixups

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheYardsLinksHoldUnderAnotherRoot(t *testing.T) {
	// The yard is reached through a link, as where /var/lib is on another disk.
	deep, link := filepath.Join(t.TempDir(), "a/b/c"), filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.MkdirAll(deep, 0o700))
	require.NoError(t, os.Symlink(deep, link))
	require.NoError(t, LayYard(filepath.Join(link, "yard")))

	names, err := filepath.Glob(filepath.Join(deep, "yard/*"))
	require.NoError(t, err)
	require.NotEmpty(t, names)
	for _, name := range names {
		target, err := os.Readlink(name)
		require.NoError(t, err)
		assert.False(t, filepath.IsAbs(target), target)
		resolved, err := filepath.EvalSymlinks(name)
		require.NoError(t, err)
		assert.True(t, strings.HasPrefix(resolved, "/sys/fs/cgroup"), resolved)
	}
}

func TestTheYardLinksTheNodesOwnMounts(t *testing.T) {
	assert.Equal(t, map[string]string{"unified": "/sys/fs/cgroup"},
		yardLinks("0::/system.slice\n", []*mountinfo.Info{{FSType: "cgroup2", Mountpoint: "/sys/fs/cgroup"}}))
	assert.Equal(t, map[string]string{"cpu,cpuacct": "/c", "cpuset": "/s", "systemd": "/n", "unified": "/u"},
		yardLinks("3:cpu,cpuacct:/\n2:cpuset:/\n1:name=systemd:/\n0::/\n", []*mountinfo.Info{
			{FSType: "tmpfs", Mountpoint: "/", VFSOptions: "ro"},
			{FSType: "cgroup", Mountpoint: "/c", VFSOptions: "rw,cpu,cpuacct"},
			{FSType: "cgroup", Mountpoint: "/s", VFSOptions: "rw,cpuset"},
			{FSType: "cgroup", Mountpoint: "/n", VFSOptions: "rw,xattr,name=systemd"},
			{FSType: "cgroup2", Mountpoint: "/u", VFSOptions: "rw,nsdelegate"},
		}))
}
