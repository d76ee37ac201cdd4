package e2e

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/machine"
	. "drover.dev/drover/test/harness"
)

type object struct {
	path string
	size int64
}

// objectsOf lists what the lab's store has of the migration's pod.
func objectsOf(s *Space, m *Migration) (objects []object) {
	lineage := sha256.Sum256(fmt.Appendf(nil, "%q %q", s.Namespace, m.Status.SourcePodUID))
	paths, err := filepath.Glob(fmt.Sprintf("%s/%x/*", cluster.StoreDir, lineage[:16]))
	require.NoError(s, err)
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			objects = append(objects, object{path, info.Size()})
		}
	}
	return objects
}

func awaitSnapshots(s *Space, count int) {
	s.Helper()
	Eventually(s.T, func() error {
		var list v1alpha1.PodSnapshotList
		err := API.List(s.Context(), &list, client.InNamespace(s.Namespace))
		return Expect(err == nil && len(list.Items) == count, "there are %d snapshots: %v", len(list.Items), err)
	})
}

func takeSnapshot(s *Space, pod *corev1.Pod) *v1alpha1.PodSnapshot {
	s.Helper()
	name := regexp.MustCompile(`podsnapshot.drover.dev/(\S+)`).FindStringSubmatch(s.Kubectl("drover", "snapshot", pod.Name))[1]
	snapshot := &v1alpha1.PodSnapshot{}
	require.NoError(s, API.Get(s.Context(), client.ObjectKey{Namespace: s.Namespace, Name: name}, snapshot))
	require.True(s, snapshot.Status.Ready)
	return snapshot
}

func TestSnapshotsShareWhatIsUnchangedAndExpire(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := s.Start(SubjectPod("app", "--memory=1"))
	before, conn := s.State(old), s.DialSubject(old)
	const secret = "a secret that only the pod knows"
	s.Shell(old, "main", "head -c 67108864 /dev/urandom >/data; echo "+secret+" >/secret")
	sum := s.Shell(old, "main", "md5sum /data")

	var taken []*v1alpha1.PodSnapshot
	for i := range 4 {
		s.Shell(old, "main", fmt.Sprintf("echo %d >/turn", i))
		s.Get(AddressOf(old, SubjectPort), "/hit/turn")
		taken = append(taken, takeSnapshot(s, old))
	}

	s.RequireRunsOn(old, before)
	assert.Equal(t, before.Instance, s.AskOver(conn))
	assert.Greater(t, taken[0].Status.UploadedBytes, int64(64<<20))
	assert.Less(t, taken[1].Status.UploadedBytes, taken[0].Status.UploadedBytes/10)
	awaitSnapshots(s, 3)
	m := migrationOf(s, old)
	require.NotEmpty(t, objectsOf(s, m))
	for _, o := range objectsOf(s, m) {
		content, _ := os.ReadFile(o.path)
		assert.False(t, bytes.Contains(content, []byte(secret)), o.path)
	}

	// The first has expired, and the second draws on what that uploaded.
	s.Kubectl("drover", "resume", old.Name, "--from", taken[1].Name)

	pod := s.Pod(old.Name)
	state := s.State(pod)
	assert.Equal(t, before.Instance, state.Instance)
	assert.Equal(t, 2, state.Hits["turn"])
	assert.Equal(t, "1\n"+sum, s.Shell(pod, "main", "cat /turn; md5sum /data"))
	awaitSnapshots(s, 3)
	s.Kubectl("delete", "podsnapshots", "--all")
	assert.Empty(t, objectsOf(s, m))
}

func TestASnapshotRestoresNoOtherPod(t *testing.T) {
	Long(t)
	t.Parallel()
	s, foreign := NewSpace(t), NewSpace(t)
	own, other := s.Start(SubjectPod("own")), s.Start(SubjectPod("other"))
	namesake := foreign.Start(SubjectPod("own"))
	stored, ownState, otherState := takeSnapshot(s, own), foreign.State(namesake), s.State(other)

	assert.Contains(t, s.FailedWith(s.BeginAsGiven(Spec{PodName: other.Name, FromSnapshot: stored.Name}), v1alpha1.ReasonSnapshotInvalid).Status.Message, "is of pod own")
	s.RequireRunsOn(other, otherState)

	// Someone who can write the bucket puts it in the place of another namespace's.
	victim := takeSnapshot(foreign, namesake)
	manifests := func(s *Space, pod *corev1.Pod) (path string) {
		for _, o := range objectsOf(s, migrationOf(s, pod)) {
			if filepath.Ext(o.path) == ".manifest" {
				path = o.path
			}
		}
		return path
	}
	require.NoError(t, os.Rename(manifests(s, own), manifests(foreign, namesake)))
	foreign.FailedWith(foreign.BeginAsGiven(Spec{PodName: namesake.Name, FromSnapshot: victim.Name}), v1alpha1.ReasonSnapshotInvalid)
	foreign.RequireRunsOn(namesake, ownState)
}

func TestNoPodIsGivenUpForASnapshotWithAnAlteredByte(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("app"))
	stored, before := takeSnapshot(s, pod), s.State(pod)
	objects := objectsOf(s, migrationOf(s, pod))
	pack := objects[slices.IndexFunc(objects, func(o object) bool { return filepath.Ext(o.path) == ".pack" })].path
	content, err := os.ReadFile(pack)
	require.NoError(t, err)
	content[len(content)/2]++
	require.NoError(t, os.WriteFile(pack, content, 0o600))

	m := s.FailedWith(s.BeginAsGiven(Spec{PodName: pod.Name, FromSnapshot: stored.Name}), v1alpha1.ReasonSnapshotInvalid)

	assert.Contains(t, m.Status.Message, "altered")
	s.RequireRunsOn(pod, before)
}

func TestASnapshotGoesToASiblingOnlyOnceItsOwnPodHasGone(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(SubjectPod("web"), 2))
	pods := s.AwaitPods(2)
	before, stored := s.State(&pods[0]), takeSnapshot(s, &pods[0])
	moved := s.MoveAsGiven(&pods[0], otherThan(&pods[0]))

	require.Contains(t, pluginRefusal(s, "resume", pods[1].Name, "--from", stored.Name), "the program that pod "+moved.Name+" runs")

	s.Kubectl("delete", "pod", moved.Name)
	s.Kubectl("drover", "resume", pods[1].Name, "--from", stored.Name)
	s.RequireSame(AddressOf(s.Pod(pods[1].Name), SubjectPort), before)
	s.AwaitPods(2)
}

func TestNoPodIsGivenUpForASnapshotThatARolloutWouldDelete(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := s.StartSet(SubjectPod("db"))
	stored := takeSnapshot(s, old)
	s.Kubectl("set", "env", "statefulset/db", "REVISION=2")
	Await(s, old, "replaced", func(pod *corev1.Pod) bool { return pod.UID != old.UID })
	pod := s.Pod(old.Name)
	before := s.State(pod)

	require.Contains(t, pluginRefusal(s, "resume", pod.Name, "--from", stored.Name), v1alpha1.ReasonRolloutPending)

	s.RequireRunsOn(pod, before)
}

func TestOnlyTheControllerWritesASnapshot(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	s.Kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
	editor, node := dryRunAs(t, "editor"), dryRunAs(t, "system:node:"+Node1.Name, "system:nodes")
	Eventually(t, func() error {
		return editor.List(t.Context(), &v1alpha1.PodSnapshotList{}, client.InNamespace(s.Namespace))
	})

	for _, user := range []client.Client{editor, node} {
		assert.ErrorContains(t, user.Create(t.Context(), &v1alpha1.PodSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: "forged"}}), "forbidden")
		assert.ErrorContains(t, user.Get(t.Context(), client.ObjectKey{Namespace: "drover-system", Name: "drover-snapshot-key"}, &corev1.Secret{}), "forbidden")
	}
}

// withStore runs the controller with another store, or with none, until the test ends.
func withStore(t *testing.T, url string) { withControllerFlag(t, "--snapshot-store="+url) }

func TestAPodRunsOnIfTheStoreFails(t *testing.T) {
	Long(t)
	refused := func(t *testing.T, cause string) {
		s := NewSpace(t)
		pod := s.Start(SubjectPod("app"))
		before, conn := s.State(pod), s.DialSubject(pod)
		for _, mode := range []v1alpha1.StoreMode{v1alpha1.StoreSnapshot, v1alpha1.StoreSuspend} {
			assert.Contains(t, s.FailedWith(s.BeginAsGiven(Spec{PodName: pod.Name, Store: mode}), v1alpha1.ReasonStoreFailed).Status.Message, cause)
			s.RequireRunsOn(pod, before)
			assert.Equal(t, before.Instance, s.AskOver(conn))
		}
		awaitSnapshots(s, 0)
	}
	mountOver := func(t *testing.T, options string) {
		On(t, Node1, `mount -t tmpfs -o "$1" none "$2"`, options, machine.SharedDir)
		t.Cleanup(func() { On(t, Node1, `umount "$1"`, machine.SharedDir) })
	}
	t.Run("full", func(t *testing.T) {
		mountOver(t, "size=64k")
		refused(t, "no space left on device")
	})
	t.Run("not the one that the others have", func(t *testing.T) {
		mountOver(t, "size=256m")
		refused(t, "The controller cannot read what node node1 has written")
	})
	t.Run("not set up", func(t *testing.T) {
		withStore(t, "")
		refused(t, "no snapshot store")
	})
}

// startS3 runs SeaweedFS in the control plane's network, and returns its bucket's URL.
func startS3(t *testing.T) string {
	weed, err := cache.SeaweedFS(t.Context())
	require.NoError(t, err)
	ip := Lab.ControlPlane.IPs[0].String()
	users := filepath.Join(t.TempDir(), "users.json")
	require.NoError(t, os.WriteFile(users, []byte(`{"identities": [{"name": "anonymous", "actions": ["Admin", "Read", "Write", "List"]}]}`), 0o600))
	ctx, stop := context.WithCancel(context.Background())
	server := exec.CommandContext(ctx, "nsenter", "--net="+Lab.ControlPlane.NetNS(), weed, "-logtostderr", "server", "-s3", "-s3.config="+users,
		"-ip="+ip, "-dir="+t.TempDir(), "-master.volumeSizeLimitMB=64", "-volume.max=32", "-master.telemetry=false")
	require.NoError(t, server.Start())
	t.Cleanup(func() {
		stop()
		_ = server.Wait()
	})
	endpoint := ip + ":8333"
	Eventually(t, func() error {
		_, err := Request(t.Context(), http.MethodPut, endpoint, "/snapshots")
		return err
	})
	return "s3://snapshots?endpoint=http://" + endpoint + "&region=lab&use_path_style=true&anonymous=true&request_checksum_calculation=when_required"
}

func TestAnS3ServerIsAStore(t *testing.T) {
	Long(t)
	withStore(t, startS3(t))
	s := NewSpace(t)
	old := s.Start(SubjectPod("app", "--memory=32"))
	before := s.State(old)
	stored := func() string { return s.Get(Lab.ControlPlane.IPs[0].String()+":8333", "/snapshots?list-type=2") }

	m := suspend(s, old)
	assert.Contains(t, stored(), ".manifest")
	assert.Empty(t, objectsOf(s, m))
	s.Kubectl("drover", "resume", old.Name)

	assert.Empty(t, s.RequireSame(AddressOf(requireResumed(s, m), SubjectPort), before).Corrupt)
	assert.NotContains(t, stored(), "<Key>")
}
