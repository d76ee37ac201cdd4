package node

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"drover.dev/drover/api/v1alpha1"
)

func TestADiskIsReportedUnusedOnlyWhenNothingOfItIsLeft(t *testing.T) {
	disk, unseen := v1alpha1.Disk{Volume: "data", Driver: "disks", Handle: "1"}, v1alpha1.Disk{Volume: "raw", Driver: "disks", Handle: "2"}
	published, staged := "pods/uid/volumes/kubernetes.io~csi/data", fmt.Sprintf("plugins/kubernetes.io/csi/disks/%x", sha256.Sum256([]byte("1")))
	for name, left := range map[string]string{"nothing": "", "the pod's record": published, "the node's record": staged, "another mount": "elsewhere"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				kubelet := Kubelet{Root: t.TempDir(), Node: "node"}
				at := func(path ...string) string { return filepath.Join(kubelet.Root, filepath.Join(path...)) }
				for _, dir := range []string{published, staged, "elsewhere"} {
					require.NoError(t, os.MkdirAll(at(dir, "mount"), 0o700))
					require.NoError(t, os.WriteFile(at(dir, "vol_data.json"), nil, 0o600))
				}
				require.NoError(t, unix.Mount("disk", at("elsewhere", "mount"), "tmpfs", 0, ""))
				t.Cleanup(func() { _ = unix.Unmount(at("elsewhere", "mount"), 0) })
				require.NoError(t, unix.Mount(at("elsewhere", "mount"), at(published, "mount"), "", unix.MS_BIND, ""))
				node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node"}}
				node.Status.VolumesInUse = []corev1.UniqueVolumeName{disk.UniqueName(), unseen.UniqueName()}
				api := fake.NewClientBuilder().WithObjects(node).Build()

				release := kubelet.WatchDisks(api, "uid", []v1alpha1.Disk{disk, unseen})
				require.NoError(t, unix.Unmount(at(published, "mount"), 0))
				for _, dir := range []string{published, staged, "elsewhere"} {
					if dir != left {
						_ = unix.Unmount(at(dir, "mount"), 0)
						require.NoError(t, os.RemoveAll(at(dir)))
					}
				}
				err := release(t.Context())

				want := node.Status.VolumesInUse
				if left == "" {
					require.NoError(t, err)
					want = want[1:]
				} else {
					require.ErrorIs(t, err, context.DeadlineExceeded)
				}
				after := &corev1.Node{}
				require.NoError(t, api.Get(t.Context(), client.ObjectKeyFromObject(node), after))
				assert.Equal(t, want, after.Status.VolumesInUse)
			})
		})
	}
}
