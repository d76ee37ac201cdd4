package provision

import (
	"encoding/json"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/hack/lab/cluster"
)

func TestNetworkConfigurationListsEachRange(t *testing.T) {
	ranges := []netip.Prefix{netip.MustParsePrefix("10.79.1.0/24"), netip.MustParsePrefix("fd00:79:0:1::/64")}
	for families := 1; families <= len(ranges); families++ {
		files, err := renderNodeFiles(&cluster.Machine{Name: "node1", PodCIDRs: ranges[:families]}, cluster.State{CNI: cluster.CNIFlannel})
		require.NoError(t, err)
		var config struct {
			Plugins []struct {
				IPAM struct {
					Ranges [][]struct{ Subnet netip.Prefix }
				}
			}
		}
		require.NoError(t, json.Unmarshal(files["/etc/cni/net.d/10-lab.conflist"], &config))
		listed := config.Plugins[0].IPAM.Ranges
		require.Len(t, listed, families)
		assert.Equal(t, ranges[families-1], listed[families-1][0].Subnet)
	}
}

func TestNodeReady(t *testing.T) {
	var node corev1.Node
	require.Error(t, nodeReady(&node))
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionFalse, Message: "no CNI"}}
	require.EqualError(t, nodeReady(&node), "no CNI")
	node.Status.Conditions[0].Status = corev1.ConditionTrue
	node.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeNotReady}}
	require.Error(t, nodeReady(&node))
	node.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeUnschedulable}}
	assert.NoError(t, nodeReady(&node), "a cordoned node is ready")
}
