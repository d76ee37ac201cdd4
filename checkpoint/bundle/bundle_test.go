package bundle

import (
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
)

func TestCgroupPathsOfBothDrivers(t *testing.T) {
	for given, want := range map[string]string{
		"/kubepods/pod1/abc": "/kubepods/pod1/abc",
		"kubepods-burstable-pod1_2.slice:cri-containerd:abc": "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/cri-containerd-abc.scope",
	} {
		assert.Equal(t, want, CgroupPath(&specs.Spec{Linux: &specs.Linux{CgroupsPath: given}}))
	}
}
