package hidden

import (
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/features"
)

func TestAThreadIsFoundOnceItUsesAFeature(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil || os.Geteuid() != 0 {
		t.Skip("NOT TESTED: it needs root and BTF")
	}
	usedBy := func(t *testing.T, tid int) (used []features.Feature) {
		users, err := Users()
		require.NoError(t, err)
		for feature, threads := range users {
			if slices.Contains(threads, tid) {
				used = append(used, feature)
			}
		}
		return used
	}
	for _, c := range []struct {
		feature features.Feature
		use     func() error
	}{
		{features.Landlock, enterLandlock},
		{features.SyscallDispatch, func() error {
			const everyAddress = 1 << 62 // No call from these is caught.
			return unix.Prctl(unix.PR_SET_SYSCALL_USER_DISPATCH, unix.PR_SYS_DISPATCH_ON, 0, everyAddress, 0)
		}},
	} {
		t.Run(string(c.feature), func(t *testing.T) {
			assert.Empty(t, usedBy(t, os.Getpid()))
			tid, release, err := onSpareThread(c.use)
			if err != nil {
				t.Skipf("NOT TESTED: this kernel lacks it: %v", err)
			}
			defer release()
			assert.Equal(t, []features.Feature{c.feature}, usedBy(t, tid))
		})
	}
}
