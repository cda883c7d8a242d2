import { type Kernel, KernelMessage } from "@jupyterlab/services";

import type { Request } from "./snapshot";

export const TARGET = "nb_ddp";

/** Whether the kernel has heard it. See nb_ddp/views/sidebar.py for why it takes this form. */
export async function send(
  kernel: Kernel.IKernelConnection | null | undefined,
  request: Request,
): Promise<boolean> {
  if (kernel?.connectionStatus === "connected" && kernel.status !== "dead") {
    const message = KernelMessage.createMessage<KernelMessage.ICommInfoRequestMsg>({
      msgType: "comm_info_request",
      channel: "shell",
      session: kernel.clientId,
      username: kernel.username,
      content: { target_name: TARGET, ...{ [TARGET]: request } },
    });
    const control = { ...message, channel: "control" } as unknown as KernelMessage.IControlMessage;
    // If the kernel goes away first, its status tells.
    return kernel.sendControlMessage(control, true).done.then(Boolean, () => false);
  }
  return false;
}
