package e2e

import (
	"encoding/base64"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

const (
	tokenFolder = "/var/run/secrets/kubernetes.io/serviceaccount"
	tokenFile   = tokenFolder + "/token"
)

func TestOpenFilesOfTheKubeletStillWork(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		s.Publish("first")
		pod := onRuntime(s.FilerPod("reader", "main", "peer"))
		mountSettings(pod)
		Mount(pod, "about", corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{Items: []corev1.DownwardAPIVolumeFile{
			{Path: "uid", FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}},
		}}})
		mountSubPath(pod, "config", "key", "/etc/app.conf")
		mountSubPath(pod, "secret", "sub", "/etc/app.d")
		pod.Spec.Containers[1].SecurityContext = &corev1.SecurityContext{ReadOnlyRootFilesystem: new(true)}
		pod = s.Start(pod)
		filers := s.Filers(&pod)
		f, peer := filers[0], filers[1]

		// These are opened before an update, and the rest after it.
		f.Each("open", "/config/key", "/secret/key", "/etc/app.conf", "/etc/app.d/key")
		peer.Each("open", "/config/key", "/secret/key")
		peer.Do("chdir", "/config/sub")
		f.Update("second")
		f.Each("open", "/config/sub/key", "/secret/sub/key", "/about/uid", tokenFile, "/config/sub", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
		f.Each("map", "/config/key", "/secret/sub/key", "/about/uid")
		f.Do("open", "/dev/termination-log", "rw")
		f.Do("chdir", "/secret/sub")
		f.Sh("echo 10.1.2.3 added >>/etc/hosts; echo options edited >>/etc/resolv.conf")
		held := []string{"/config/key", "/secret/key", "/etc/app.conf", "/etc/app.d/key", "/config/sub/key", "/secret/sub/key", "/about/uid", tokenFile}
		content, mapped := f.Each("read", held...), f.Each("peek", "/config/key", "/secret/sub/key", "/about/uid")
		require.Equal(t, "first", content["/etc/app.conf"])
		require.Equal(t, "second", mapped["/secret/sub/key"])

		for _, to := range []string{Node2.Name, Node3.Name} {
			f.Do("write", "/dev/termination-log", to)
			old := pod

			pod = s.Move(pod, to)

			assert.Equal(t, content, f.Each("read", held...), "an open file keeps its content, as over an update")
			assert.Equal(t, mapped, f.Each("peek", "/config/key", "/secret/sub/key", "/about/uid"))
			assert.Equal(t, "first", peer.Do("read", "/secret/key"))
			assert.Equal(t, "second", f.Do("cat", "key"), "the working directory")
			assert.Equal(t, "key", f.Do("list", "/config/sub"))
			assert.Equal(t, f.Each("cat", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"), f.Each("read", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"))
			hosts := f.Do("read", "/etc/hosts")
			assert.Contains(t, hosts, pod.Status.PodIP+"\t")
			assert.NotContains(t, hosts, old.Status.PodIP+"\t")
			assert.Equal(t, 1, strings.Count(hosts, "10.1.2.3 added"))
			assert.Contains(t, f.Do("read", "/etc/resolv.conf"), "options edited")

			assert.Equal(t, string(pod.UID), f.Do("cat", "/about/uid"))
			assert.Equal(t, "second", f.Do("cat", "/etc/app.conf"))
			claims, err := base64.RawURLEncoding.DecodeString(strings.Split(f.Do("cat", tokenFile), ".")[1])
			require.NoError(t, err)
			assert.Contains(t, string(claims), pod.UID, "the token is the new pod's")
			assert.Empty(t, f.Sh("find / /config /secret /about "+tokenFolder+" -xdev -name '*drover*'"))
		}
		assert.Equal(t, "node2node3", f.Do("cat", "/dev/termination-log"))
	})
}

func TestWatchesOnTheKubeletsVolumesSeeUpdates(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Publish("first")
	pod := fromBothRuntimes(s.FilerPod("watcher", "main"))
	mountSettings(pod)
	pod = s.Start(pod)
	f := s.Filers(&pod)[0]
	f.Each("watch", "/config", "/secret", tokenFolder, tokenFile, "/etc/hosts")
	// Watches outlive the files that are removed while they are open.
	f.Do("open", "/disk/removed", "rw")
	f.Each("open", "/config/sub/key", "/config/sub")
	f.Each("watch", "/disk/removed", "/config/sub/key", "/config/sub")
	f.Sh("rm /disk/removed")
	f.Update("second")
	f.Events()

	for _, to := range []string{Node2.Name, Node3.Name} {
		f.Each("watch", "/config/key", "/secret/sub")

		pod = s.Move(pod, to)

		events := f.Events()
		assert.Subset(t, events, []string{"moved " + tokenFolder + " ..data", "modify " + tokenFile, "modify /etc/hosts"}, "what differs is announced")
		assert.NotRegexp(t, ` /(config |config/key|secret)`, strings.Join(events, "\n"), "what is the same is not")
		f.Do("write", "/disk/removed", to)
		f.Update(to)
		assert.Subset(t, f.Events(), []string{"moved /config ..data", "moved /secret ..data", "gone /config/key", "gone /secret/sub", "modify /disk/removed"})
	}
}
