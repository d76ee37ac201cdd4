package helper

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheFreezerOfCgroupV1ComesBeforeTheUnifiedOne(t *testing.T) {
	for cgroups, want := range map[string][2]string{
		"0::/pod/a:b\n": {"/sys/fs/cgroup/pod/a:b/cgroup.freeze", "1"},
		"3:cpu:/x\n2:devices,freezer:/pod\n0::/y\n": {"/sys/fs/cgroup/freezer/pod/freezer.state", "FROZEN"},
	} {
		control, frozen := freezerOf(cgroups)
		assert.Equal(t, want, [2]string{control, frozen})
	}
}
