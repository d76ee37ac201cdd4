package priority

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	class  = "kubepods.slice/kubepods-besteffort.slice"
	podA   = class + "/a.slice"
	podB   = class + "/b.slice"
	system = "system.slice"
	agent  = system + "/agent.service"
)

var usual = map[string]string{
	"kubepods.slice/cpu.weight": "79", class + "/cpu.weight": "1",
	podA + "/cpu.weight": "1", podA + "/cpu.max": "10000", podA + "/c/cpu.max": "10000", podA + "/c/cpu.weight": "1",
	podB + "/cpu.weight": "1", podB + "/cpu.max": "max", podB + "/c/cpu.max": "max",
	system + "/cpu.weight": "100", agent + "/cpu.weight": "5000",
}

// node is a folder of plain files that stand for controls.
type node struct {
	*testing.T
	*Board
	root string
}

func newNode(t *testing.T) node {
	n := node{t, &Board{Note: filepath.Join(t.TempDir(), "note.json"), Limit: time.Hour}, t.TempDir()}
	for name, value := range usual {
		n.set(name, value)
	}
	return n
}

func (n node) set(name, value string) {
	file := filepath.Join(n.root, name)
	require.NoError(n, os.MkdirAll(filepath.Dir(file), 0o700))
	require.NoError(n, os.WriteFile(file, []byte(value), 0o600))
}

func (n node) raise(pod string) {
	ofPod, ofServices, err := hierarchyAt(n.root, true).Wishes([]string{filepath.Join(n.root, pod, "c")}, []string{filepath.Join(n.root, agent)})
	require.NoError(n, err)
	require.NoError(n, n.Raise(Claim(pod), append(ofPod, ofServices...)))
}

// changed returns the controls that differ from the usual.
func (n node) changed() map[string]string {
	found := map[string]string{}
	for name := range usual {
		if content, err := os.ReadFile(filepath.Join(n.root, name)); err == nil {
			found[name] = strings.TrimSpace(string(content))
		}
	}
	maps.DeleteFunc(found, func(name, value string) bool { return usual[name] == value })
	return found
}

func TestTheWayToAPodIsRaisedUntilItsLastClaimEnds(t *testing.T) {
	n := newNode(t)
	n.raise(podA)
	assert.Equal(t, map[string]string{
		class + "/cpu.weight": "316", podA + "/cpu.weight": "316", system + "/cpu.weight": "316", podA + "/cpu.max": "max", podA + "/c/cpu.max": "max",
	}, n.changed())

	n.raise(podB)
	n.raise(podA)
	require.NoError(t, n.Release(podA))
	assert.Equal(t, map[string]string{class + "/cpu.weight": "316", podB + "/cpu.weight": "316", system + "/cpu.weight": "316"}, n.changed())

	require.NoError(t, n.Release(podB))
	assert.Empty(t, n.changed())
	assert.NoFileExists(t, n.Note)
}

func TestAServiceIsModestExceptInAPause(t *testing.T) {
	n := newNode(t)
	modest, err := hierarchyAt(n.root, true).Modest(filepath.Join(n.root, system), filepath.Join(n.root, podA, "c"))
	require.NoError(t, err)
	n.raise(podA)
	require.NoError(t, n.Lower(modest))
	assert.Equal(t, "316", n.changed()[system+"/cpu.weight"])

	require.NoError(t, n.Release(podA))
	assert.Equal(t, map[string]string{system + "/cpu.weight": "19"}, n.changed())

	n.set(system+"/cpu.weight", "10")
	require.NoError(t, n.Lower(modest))
	assert.Equal(t, "10", n.changed()[system+"/cpu.weight"])
}

func TestWhatTheKubeletSetsMeanwhileStands(t *testing.T) {
	n := newNode(t)
	n.raise(podA)
	n.set(podA+"/cpu.max", "30000")
	n.raise(podA)
	assert.Equal(t, "max", n.changed()[podA+"/cpu.max"])
	n.set(class+"/cpu.weight", "7")
	require.NoError(t, os.RemoveAll(filepath.Join(n.root, podA, "c")))

	require.NoError(t, n.Release(podA))
	assert.Equal(t, map[string]string{podA + "/cpu.max": "30000", class + "/cpu.weight": "7"}, n.changed())
}

func TestALaterBoardPutsBackWhatWasLeft(t *testing.T) {
	n := newNode(t)
	n.raise(podA)
	require.NoError(t, (&Board{Note: n.Note}).Recover())
	assert.Empty(t, n.changed())
	assert.NoFileExists(t, n.Note)

	require.NoError(t, os.WriteFile(n.Note, []byte(`{"version":2}`), 0o600))
	assert.ErrorContains(t, n.Recover(), "version 2")
}

func TestAForgottenClaimRunsOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		n.raise(podA)
		<-time.After(n.Limit - time.Second)
		assert.NotEmpty(t, n.changed())
		<-time.After(2 * time.Second)
		assert.Empty(t, n.changed())
	})
}
