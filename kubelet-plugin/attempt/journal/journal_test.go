package journal

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"drover.dev/drover/kubelet-plugin/attempt/commit"
)

func open(t *testing.T, path string) *Journal {
	t.Helper()
	j, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { _ = j.Close() })
	return j
}

func holding(t *testing.T, value []byte) *Journal {
	t.Helper()
	j := open(t, filepath.Join(t.TempDir(), "journal.db"))
	require.NoError(t, j.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(bucket).Put([]byte("6f1c-2"), value) }))
	return j
}

func TestTheLatestRecordOfEachAttemptOutlastsARestart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal.db")
	j := open(t, path)
	kept, dropped := Key{Migration: "a", Number: 1}, Key{Migration: "a", Number: 1, Within: true}
	require.NoError(t, j.Put(Record{Attempt: kept, Source: commit.SourceCopying}))
	require.NoError(t, j.Put(Record{Attempt: kept, Source: commit.SourceGo}))
	require.NoError(t, j.Put(Record{Attempt: dropped, Target: commit.TargetWaiting}))
	require.NoError(t, j.Delete(dropped))
	require.NoError(t, j.Close())

	records, err := open(t, path).All()
	require.NoError(t, err)
	require.Equal(t, []Record{{Version: version, Attempt: kept, Source: commit.SourceGo}}, records)
}

func TestAVersion1RecordOpensWhole(t *testing.T) {
	stored, err := os.ReadFile("testdata/record-v1.json")
	require.NoError(t, err)
	records, err := holding(t, stored).All()
	require.NoError(t, err)
	again, err := json.Marshal(records[0])
	require.NoError(t, err)
	require.JSONEq(t, string(stored), string(again))
}

func TestARecordOfALaterReleaseIsNotSkipped(t *testing.T) {
	_, err := holding(t, []byte(`{"version": 2}`)).All()
	require.ErrorContains(t, err, "has version 2")
}
