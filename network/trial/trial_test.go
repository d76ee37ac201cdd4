package trial

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/network/networktest"
)

func TestMain(m *testing.M) { networktest.Main(m) }

func TestTheTrialPassesAndLeavesTheNodeAsItWas(t *testing.T) {
	list := func() string {
		listed, err := exec.Command("sh", "-ec", "ip -brief link; nft list tables").Output()
		require.NoError(t, err)
		return string(listed)
	}
	before := list()
	require.NoError(t, Run(t.Context()))
	require.Equal(t, before, list())
}
