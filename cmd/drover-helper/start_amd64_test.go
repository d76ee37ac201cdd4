package main

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// With inittrace, Go's runtime says that it has started.
func TestGoCodeRunsUnlessTheStageHasNoWork(t *testing.T) {
	program := filepath.Join(t.TempDir(), "helper")
	build := exec.Command("go", "build", "-ldflags=-E start", "-o", program)
	build.Env = append(build.Environ(), "CGO_ENABLED=0")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	for variable, runs := range map[string]bool{
		"CRTOOLS_SCRIPT_ACTION=post-restore": false,
		"CRTOOLS_SCRIPT_ACTION=pre-restore":  false,
		"CRTOOLS_SCRIPT_ACTION=pre-resume":   true,
		"CRTOOLS_SCRIPT_ACTIONS=other":       true,
		"C=":                                 true,
	} {
		helper := &exec.Cmd{Path: program, Args: []string{"unknown"}, Env: []string{"A=b", variable, "GODEBUG=inittrace=1"}}
		output, _ := helper.CombinedOutput()
		assert.Equal(t, runs, len(output) > 0, variable)
	}
}
