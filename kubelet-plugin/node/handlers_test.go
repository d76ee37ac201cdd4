package node

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyARuntimeThatDiffersHasASetupOfItsOwn(t *testing.T) {
	var h handlers
	require.NoError(t, json.Unmarshal([]byte(`{"defaultRuntimeName": "runc", "runtimes": {
		"drover": {"options": null},
		"runc": {"options": {"BinaryName": "/usr/bin/runc", "SystemdCgroup": true}, "baseRuntimeSpec": "/base.json"},
		"alias": {},
		"crun": {"options": {"BinaryName": "crun"}},
		"hardened": {"baseRuntimeSpec": "/hard.json"},
		"apart": {"cniConfDir": "/etc/cni/apart"}
	}}`), &h))
	for _, name := range []string{"", "runc", "alias"} {
		assert.Empty(t, h.ownSetup(name), name)
	}
	for name, want := range map[string]string{"crun": `binary "crun"`, "hardened": "/hard.json", "apart": "/etc/cni/apart", "removed": "no longer"} {
		assert.Contains(t, h.ownSetup(name), want)
	}
}
